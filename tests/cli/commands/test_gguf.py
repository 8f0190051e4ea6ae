"""`leadout gguf export` and `repair`, judged by the `gguf` package and by draft logits."""

import json
import shutil
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from safetensors.torch import load_file

from leadout.checkpoints.config import Config
from leadout.checkpoints.files import read_json
from leadout.checkpoints.gguf.container import read_gguf
from leadout.checkpoints.locate import locate
from leadout.cli.main import main
from leadout.models.families.dflash_gguf_keys import drafter_keys, key_faults
from support import ggufs, judges, tiny
from support.rig import KERNELS, Rig, relative_error

TOKENS = tiny.random_tokens(3 * judges.DRAFT_WINDOW)
LOST = {
    "dflash.attention.sliding_window": judges.DRAFT_WINDOW,
    "dflash.attention.sliding_window_pattern": [True, True],
    "dflash.rope.dimension_count": 32,
    "dflash.rope.freq_base": 5e5,
    "dflash.rope.scaling.type": "none",
}


@pytest.fixture
def leadout(capsys):
    """The JSON of a command that succeeds, or the message of one that must fail."""

    def run(*words, fails=False):
        status = main(["gguf", *map(str, words), "--json"])
        printed = capsys.readouterr()
        assert bool(status) == fails, printed.err
        assert "unexpected" not in printed.err
        assert not list(Path().glob("*.partial"))
        return printed.err.splitlines()[-1] if fails else json.loads(printed.out)

    return run


@pytest.fixture
def folder(tiny_drafters):
    return tiny_drafters["laguna"].folder


@pytest.fixture
def sound(leadout, folder, tiny_model):
    leadout("export", folder, "sound.gguf", "--target", tiny_model())
    return Path("sound.gguf")


def drafted(target, drafter, backend="reference"):
    rig = Rig(target, backend, drafter=drafter, slots=1)
    rig.logits(TOKENS)
    return rig.draft(5, len(TOKENS), judges.BLOCK - 1)


def tensor_bytes(path):
    return [(name, kind, a.shape, a.tobytes()) for name, a, kind in ggufs.read(path)[1]]


@pytest.mark.parametrize("kind", ["laguna", "generic", "dflash2"])
@pytest.mark.parametrize(("weight_type", "tolerance"), [("bf16", 0.01), ("Q8_0", 0.04)])
def test_exports_draft_as_the_reference_does(
    leadout, tiny_drafters, tiny_model, kind, weight_type, tolerance
):
    drafter = tiny_drafters[kind]
    report = leadout("export", drafter.folder, "d.gguf", "--type", weight_type)
    assert report["bytes"] == Path("d.gguf").stat().st_size
    with torch.no_grad():
        expected = drafter.logits(tiny.judge(tiny_model()), TOKENS, 5)
    for backend in ("reference", KERNELS[0]):
        assert relative_error(drafted(tiny_model(), "d.gguf", backend), expected) < tolerance
    tensors = {name: (array, stored) for name, array, stored in ggufs.read("d.gguf")[1]}
    weight, wanted = load_file(drafter.folder / "model.safetensors"), Type[weight_type.upper()]
    assert tensors["fc.weight"][1] == wanted
    assert np.array_equal(
        tensors["fc.weight"][0], gguf.quantize(weight["fc.weight"].numpy(), wanted)
    )
    assert key_faults(read_gguf(Path("d.gguf")), Config.load(drafter.folder)) == []
    assert key_faults(read_gguf(Path("d.gguf"))) == []


def test_an_export_has_poolsides_layout_and_the_targets_tokenizer(leadout, sound, tiny_model):
    keys, tensors = ggufs.read(sound)
    # With six layers, poolside's file has 49 and 27.
    assert Counter(kind for *_, kind in tensors) == {Type.BF16: 1 + 2 * 8, Type.F32: 3 + 2 * 4}
    assert (tensors[0][0], tensors[0][1].shape) == ("enc.aux_norm.weight", (2, 64))
    assert keys["dflash.target_layers"] == ([1, 3], GGUFValueType.ARRAY, GGUFValueType.INT32)
    assert keys["tokenizer.ggml.mask_token_id"] == (tiny.MASK, GGUFValueType.UINT32)
    expected = ggufs.vocabulary(tiny_model())
    del expected["tokenizer.chat_template"]
    assert {key: keys[key][0] for key in expected} == expected
    named = ggufs.rewrite(sound, Path("named.gguf"), {"general.license": "MIT"})
    leadout("export", named, "again.gguf")
    assert ggufs.read("again.gguf")[0] == ggufs.read(named)[0]
    assert tensor_bytes("again.gguf") == tensor_bytes(sound)


def test_a_real_config_gives_the_keys_of_poolsides_file(laguna_data):
    path = laguna_data / "S-2.1-DFlash-NVFP4" / "config.b3b5921a.json"
    keys = drafter_keys(Config(read_json(path), "config"))
    assert {key.removeprefix("dflash."): value for key, value in keys.items()} == {
        "decoder_arch": "laguna",
        "block_count": 6,
        "context_length": 1048576,
        "embedding_length": 3072,
        "feed_forward_length": 12288,
        "block_size": 16,
        "attention.head_count": 72,
        "attention.head_count_kv": 8,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": [True] * 6,
        "rope.freq_base": 5e5,
        "rope.dimension_count": 128,
        "rope.scaling.type": "none",
        "target_layers": [2, 11, 20, 30, 39, 48],
        "tokenizer.ggml.mask_token_id": 12,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def test_every_setting_of_a_drafter_survives_export(leadout, tiny_drafters, tiny_model):
    folder = Path(shutil.copytree(tiny_drafters["generic"].folder, "drafter"))
    generator = torch.Generator().manual_seed(0)

    def extend(tensors):
        tensors["lm_head.weight"] = torch.randn(96, 64, generator=generator)
        tensors["embed_tokens.weight"] = torch.randn(tiny.VOCAB, 64, generator=generator)
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})
        tensors["d2t"] = torch.arange(96) * 2
        tensors["t2d"] = torch.arange(tiny.VOCAB) % 3 == 0

    tiny.edit_tensors(folder, extend)
    rotary = {**tiny.YARN, "rope_theta": 1e4, "beta_fast": 8.0, "attention_factor": 1.25}
    scales = {"input_embedding_scale": 2.0, "output_multiplier": 0.5}
    tiny.edit_config(folder, draft_vocab_size=96, is_causal=False, rope_parameters=rotary, **scales)
    tiny.edit_config(folder, leadout_target_fingerprint={"version": 1})
    leadout("export", folder, "d.gguf")
    assert locate("d.gguf").config().values["leadout_target_fingerprint"] == {"version": 1}
    assert torch.equal(drafted(tiny_model(), "d.gguf"), drafted(tiny_model(), folder))
    assert Rig(tiny_model(), drafter="d.gguf").drafter.tokens.tolist() == list(range(0, 288, 3))


def test_lost_window_and_rotary_keys_are_named_and_restored(
    leadout, sound, folder, tiny_model, caplog
):
    unknown = {
        "maker.note": "kept",
        "maker.list": ([1, 2], GGUFValueType.ARRAY, GGUFValueType.UINT8),
    }
    changes = dict.fromkeys(LOST) | unknown | {"general.alignment": 64}
    broken = ggufs.rewrite(sound, Path("broken.gguf"), changes)
    before, expected = broken.read_bytes(), drafted(tiny_model(), sound)
    assert "lacks keys" not in caplog.text
    assert relative_error(drafted(tiny_model(), broken), expected) > 0.05
    assert all(f"{key} is missing" in caplog.text for key in LOST)

    report = leadout("repair", broken, "once.gguf", "--config", folder / "config.json")
    assert report["changes"] == [{"key": k, "old": None, "new": v} for k, v in LOST.items()]
    assert broken.read_bytes() == before
    assert tensor_bytes("once.gguf") == tensor_bytes(broken)
    kept = ggufs.read(broken)[0]
    assert ggufs.read("once.gguf")[0] == ggufs.read(sound)[0] | kept
    assert torch.equal(drafted(tiny_model(), "once.gguf"), expected)

    assert leadout("repair", "once.gguf", "twice.gguf", "--config", folder)["changes"] == []
    assert Path("twice.gguf").read_bytes() == Path("once.gguf").read_bytes()


def test_every_key_is_restored_whether_missing_or_wrong(leadout, sound, folder):
    shutil.copy(folder / "config.json", ".")
    keys = drafter_keys(Config.load(folder))
    for name, value in {
        "missing": None,
        "wrong": 7,
        "text": "\x1b[2J",
        "nan": float("nan"),
    }.items():
        broken = ggufs.rewrite(sound, Path(f"{name}.gguf"), dict.fromkeys(keys, value))
        report = leadout("repair", broken, f"{name}-mended.gguf")
        assert {change["key"]: change["new"] for change in report["changes"]} == keys
        assert ggufs.read(f"{name}-mended.gguf")[0] == ggufs.read(sound)[0]


def test_keys_that_should_not_be_there_or_have_another_type(leadout, sound, folder, capsys):
    changes = {".attention.causal": False, ".logit_scale": 3.0, ".block_size": float(judges.BLOCK)}
    ggufs.rewrite(sound, Path("broken.gguf"), changes | {".attention.head_count": [4, 4]})
    assert main(["gguf", "repair", "broken.gguf", "out.gguf", "--config", str(folder)]) == 0
    assert capsys.readouterr().out.splitlines()[:-1] == [
        "dflash.attention.causal was false and is now true",
        "dflash.block_size was 8.0 and is now 8",
        "dflash.logit_scale was 3.0 and is now 1.0",
    ]


def test_without_a_config_only_lagunas_known_values_are_restored(leadout, sound, tiny_drafters):
    ggufs.rewrite(sound, Path("a.gguf"), dict.fromkeys([*LOST, ".decoder_arch"]))
    found = {c["key"]: c["new"] for c in leadout("repair", "a.gguf", "b.gguf")["changes"]}
    assert found == LOST | {"dflash.attention.sliding_window": 512, "dflash.decoder_arch": "laguna"}
    assert leadout("repair", "b.gguf", "c.gguf")["changes"] == []
    leadout("export", tiny_drafters["generic"].folder, "generic.gguf")
    ggufs.rewrite("generic.gguf", Path("d.gguf"), {".rope.freq_base": None})
    assert "lacks dflash.rope.freq_base, which only" in leadout("repair", "d.gguf", "e", fails=True)


def test_defaults_that_the_converter_leaves_out_are_no_fault(leadout, tiny_drafters):
    folder = tiny_drafters["generic"].folder
    leadout("export", folder, "a.gguf")
    ggufs.rewrite(
        "a.gguf", Path("b.gguf"), {".rope.dimension_count": None, ".rope.scaling.type": None}
    )
    assert leadout("repair", "b.gguf", "c.gguf", "--config", folder)["changes"] == []


def test_mistakes_are_refused_and_nothing_is_lost(
    leadout, sound, folder, tiny_model, tiny_drafters
):
    data = sound.read_bytes()
    Path("link.gguf").symlink_to(sound)
    Path("mine.gguf").write_bytes(data[::-1])
    ggufs.write(Path("target.gguf"), "llama", {})
    short = Path(shutil.copytree(folder, "short"))
    tiny.edit_config(short, num_hidden_layers=1, layer_types=["sliding_attention"])
    spoiled = Path(shutil.copytree(folder, "spoiled"))
    tiny.edit_tensors(spoiled, lambda t: t["layers.1.mlp.down_proj.weight"].fill_(torch.nan))
    larger = tiny.write_model(Path("larger"), "llama", vocab_size=320)
    for words, message in [
        (("repair", sound, "link.gguf"), "is the input"),
        (("repair", sound, "mine.gguf"), "exists, with other content"),
        (("export", folder, "mine.gguf"), "exists, with other content"),
        (("repair", sound, "mine.gguf/x"), "cannot write mine.gguf/x"),
        (("repair", "absent.gguf", "x"), "cannot read absent.gguf"),
        (("repair", "target.gguf", "x"), "not a DFlash drafter"),
        (("repair", sound, "x", "--config", "absent.json"), "cannot read absent.json"),
        (("repair", sound, "x", "--config", tiny_model()), "not supported as a drafter"),
        (("repair", sound, "x", "--config", short), "blk.1.attn_q.weight is absent"),
        (("repair", sound, "x", "--config", tiny_drafters["generic"].folder), "enc.aux_norm"),
        (("export", tiny_model(), "x"), "not supported as a drafter"),
        (("export", spoiled, "x"), "layers.1.mlp.down_proj.weight in"),
        (("export", folder, "x", "--type", "q4_k"), "must be bf16 or q8_0"),
        (("export", folder, "x", "--target", larger), "has 320 tokens and the drafter 288"),
    ]:
        assert message in leadout(*words, fails=True)
    assert not Path("x").exists()
    assert (sound.read_bytes(), Path("mine.gguf").read_bytes()) == (data, data[::-1])
    assert leadout("export", folder, sound, "--target", tiny_model())["bytes"] == len(data)


def test_a_drafter_in_k_quants_and_nvfp4(leadout, tiny_model, monkeypatch):
    monkeypatch.setattr(judges, "SHAPE", judges.SHAPE | ggufs.WIDE)
    leadout("export", judges.LagunaDrafter(Path("drafter")).folder, "bf16.gguf")
    target = tiny.write_model(Path("target"), "llama", **ggufs.WIDE)
    generator, kinds = np.random.default_rng(0), [*ggufs.FACTORS, Type.NVFP4] * 5

    def requantize(tensors):
        for name, array, kind in tensors:
            if kind == Type.BF16:
                kind = kinds.pop()
                array = ggufs.random_blocks(kind, (len(array), array.shape[1] // 2), generator)
            yield name, array, kind

    def decode(tensors):
        return [(name, gguf.dequantize(array, kind), Type.F32) for name, array, kind in tensors]

    packed = ggufs.rewrite("bf16.gguf", Path("packed.gguf"), {}, requantize)
    expected = drafted(target, ggufs.rewrite(packed, Path("f32.gguf"), {}, decode))
    assert locate(str(packed)).config().text("model_type") == "laguna"
    assert torch.equal(drafted(target, packed), expected)
    assert relative_error(drafted(target, packed, KERNELS[0]), expected) < 0.05
