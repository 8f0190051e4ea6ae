import codecs
import json
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers import processors

from leadout.checkpoints.tokenizer import Tokenizer
from leadout.cli.main import main
from leadout.errors import OptionError
from leadout.models.precision import Conversion
from leadout.tools.convert.text import Text
from support import ggufs, tiny
from support.rig import FP8, KERNELS, Rig


@pytest.fixture
def copy(tmp_path, tiny_model):
    return shutil.copytree(tiny_model(), tmp_path / "b")


def changes(found):
    return {(g["name"], g["layers"], g["change"], g["count"]) for g in found["tensors"]}


def test_other_files_with_the_same_content_do_not_differ(tmp_path, tiny_model, report):
    found = report("diff", tiny_model(), tiny.write_model(tmp_path / "b", shard_size="100KB"))
    assert (found["settings"], found["tensors"], found["text"]) == ([], [], None)
    assert found["identical"] is True
    assert report("diff", tiny_model(), "b", "--headers-only")["identical"] is None
    assert found["same_tensors"] == len(tiny.load_file(tiny_model() / "model.safetensors"))


def test_each_kind_of_change_is_found(tiny_model, copy, report):
    def edit(tensors):
        for layer in (0, 2):
            tensors[f"model.layers.{layer}.self_attn.o_proj.weight"] *= 2 + layer
        tensors["model.layers.1.mlp.experts.7.up_proj.weight"].view(torch.int16)[-1, -1] ^= 1
        tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
        tensors["lm_head.weight"] = tensors["lm_head.weight"][:9]
        tensors["extra"] = torch.zeros(0)
        del tensors["model.layers.1.mlp.gate.weight"]

    tiny.edit_tensors(copy, edit)
    found = report("diff", tiny_model(), copy)
    assert found["identical"] is False
    in_headers = {
        ("extra", None, "added", 1),
        ("lm_head.weight", None, "shape", 1),
        ("model.norm.weight", None, "type", 1),
        ("model.layers.N.mlp.gate.weight", "1", "removed", 1),
    }
    assert changes(found) == in_headers | {
        ("model.layers.N.mlp.experts.E.up_proj.weight", "1", "values", 1),
        ("model.layers.N.self_attn.o_proj.weight", "0", "values", 1),
        ("model.layers.N.self_attn.o_proj.weight", "2", "values", 1),
    }
    distances = [group["relative_difference"] for group in found["tensors"]]
    assert distances[-3:] == pytest.approx([1, 3, 0]) and 0 < distances[2] < 1e-3
    assert changes(report("diff", tiny_model(), copy, "--headers-only")) == in_headers


def test_stacked_experts_are_compared_one_by_one(tiny_model, report):
    report("quantize", tiny_model("granitemoe"), "b", "--format", "fp8", "--layers", "1-2")
    assert changes(report("diff", tiny_model("granitemoe"), "b")) == {
        (f"model.layers.N.block_sparse_moe.experts.E.{name}_proj.{leaf}", "1-2", change, 16)
        for name in ("gate", "up", "down")
        for leaf, change in (("weight", "type"), ("weight_scale", "added"))
    }


def test_settings_are_listed_as_plain_text(tiny_model, copy, report, capsys):
    rotary = json.loads((copy / "config.json").read_text())["rope_parameters"]
    rotary["full_attention"]["factor"] = 32.0
    odd = {"[red]\x1b[2J": ["\x9b\u202e", float("nan")]}
    tiny.edit_config(copy, rope_parameters=rotary, **odd)
    tiny.edit_config(copy, "generation_config.json", top_k=20)
    (copy / "chat_template.jinja").write_text("{{ messages }}")
    found = {s["key"]: (s["a"], s["b"]) for s in report("diff", tiny_model(), copy)["settings"]}
    assert len(set(found.pop("chat_template"))) == 2
    assert found == {
        "config.[red]\x1b[2J": (None, ["\x9b\u202e", "NaN"]),
        "config.rope_parameters.full_attention.factor": (8.0, 32.0),
        "generation_config.top_k": (None, 20),
    }
    assert main(["diff", str(tiny_model()), str(copy)]) == 0
    lines = capsys.readouterr().out.split("\n")
    assert all(line.isprintable() for line in lines)
    assert "  generation_config.top_k: (absent) -> 20" in lines


@pytest.mark.parametrize("family", ["laguna", "granitemoe"])
def test_the_figures_are_those_of_the_decoder(tiny_model, report, text_file, family):
    """Two sequences, each longer than the window, and one longer than a chunk."""
    folder = tiny_model(family)
    tokens = Tokenizer.load(folder).encode(text_file.read_text("utf-8"), add_special_tokens=True)
    sequences = tokens[:600], tokens[600:700]
    flags = ["--max-tokens", 700, "--max-model-len", 600, "--backend", "cpu"]
    flags += [
        "--quantization-b",
        "nvfp4",
        "--dense-precision-b",
        "8bit",
        "--kv-cache-dtype-b",
        "fp8",
    ]
    found = report("diff", folder, folder, "--text", text_file, *flags)["text"]

    lossy = {"conversion": Conversion("nvfp4", "8bit"), "cache_dtype": FP8}
    rigs = Rig(folder, KERNELS[0], length=600), Rig(folder, KERNELS[0], length=600, **lossy)
    a, b = (torch.cat([rig.logits(part)[:-1] for part in sequences]).double() for rig in rigs)
    following = torch.tensor([token for part in sequences for token in part[1:]])
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=x) for x in (a, b))
    )
    assert found == pytest.approx(
        {
            "tokens": 698,
            "kl": float(kl.mean()),
            "kl_p99": float(kl.quantile(0.99)),
            "top1_agreement": float((a.argmax(1) == b.argmax(1)).double().mean()),
            "perplexity_a": float(torch.nn.functional.cross_entropy(a, following).exp()),
            "perplexity_b": float(torch.nn.functional.cross_entropy(b, following).exp()),
        },
        rel=1e-9,
    )
    assert found["kl"] > 1e-3


def test_a_written_checkpoint_predicts_as_one_quantised_at_load(tiny_model, report, text_file):
    report("quantize", tiny_model(), "b")
    flags = ["--text", text_file, "--quantization-a", "nvfp4", "--quantization-b", "8bit"]
    found = report("diff", tiny_model(), "b", *flags)["text"]
    assert (found["kl"], found["top1_agreement"]) == (0, 1)
    assert "--quantization-b has no effect" in report.log


def test_the_thread_count_reaches_the_back_end(tiny_model, report, refusal, text_file):
    words = ["diff", tiny_model(), tiny_model(), "--text", text_file, "--backend", "cpu"]
    assert report(*words, "--threads", 1)["text"] == report(*words, "-t", 2)["text"]
    assert "at most 1024, not 2000" in refusal(*words, "--threads", 2000)
    assert "at least 1, not 0" in refusal(*words, "--threads", 0)


def test_gguf_is_compared_under_the_same_names(tmp_path, report, refusal, text_file):
    """The folder holds the weights that the file stands for."""
    path = ggufs.convert(tmp_path / "a", "granitemoe", [Type.F32, Type.Q8_0])
    found = report("diff", "a", path, "--text", text_file, "--max-tokens", 100)
    assert {(group["change"], group["b"][:4]) for group in found["tensors"]} == {("type", "Q8_0")}
    assert found["same_tensors"] > 20 and found["text"]["kl"] < 0.01
    other = ggufs.rewrite(path, tmp_path / "other", {"granitemoe.context_length": 99})
    found = report("diff", path, other)
    assert [(s["key"], s["b"]) for s in found["settings"]] == [("granitemoe.context_length", 99)]
    assert found["tensors"] == []
    assert "other is GGUF" in refusal("quantize", "other", "b")


def test_what_cannot_be_compared_is_refused(tmp_path, tiny_model, copy, refusal, text_file):
    def refused(*flags):
        return refusal("diff", tiny_model(), copy, *flags)

    assert "--quantization-b needs --text" in refused("--quantization-b", "nvfp4")
    assert "cannot go with --headers-only" in refused("--text", text_file, "--headers-only")
    assert "from 2 to 4096, not 9000" in refused("--text", text_file, "--max-model-len", 9000)
    assert "from 2 to 1048576, not 0" in refused("--text", text_file, "--max-tokens", 0)
    (tmp_path / "x.txt").write_text("x")
    assert "a single token" in refused("--text", "x.txt")
    tiny.edit_tensors(copy, lambda tensors: tensors["lm_head.weight"][0, 0].fill_(torch.nan))
    assert "b gives logits that are not finite" in refused("--text", text_file)
    tokenizer = json.loads((copy / "tokenizer.json").read_text("utf-8"))
    vocab = tokenizer["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "different vocabularies" in refused("--text", text_file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "t").write_bytes(("café\r\n" * 10**5).encode(encoding))
    assert Text.read(tmp_path / "t", 5).content == "café\n" * 16


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "holds no text"),
        (codecs.BOM_UTF8, "holds no text"),
        ("café au lait".encode("cp1252"), "is not UTF-8 text"),
        (b"PAR1\0\0", "is not UTF-8 text"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, content, message):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(OptionError, match=message):
        Text.read(tmp_path / "t", 100)


def test_each_sequence_opens_as_a_prompt_does(tiny_model):
    tokenizer = Tokenizer.load(tiny_model())
    x = tokenizer.token_id("x")
    assert Text("x" * 9, 5).sequences(tokenizer, 3) == [[x] * 3, [x] * 2]
    tokenizer.inner.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    assert Text("x" * 9, 5).sequences(tokenizer, 3) == [[0, x, x], [0, x, x], [0, x]]
