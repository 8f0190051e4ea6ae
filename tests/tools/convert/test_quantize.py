"""What `leadout quantize` writes, judged by compressed-tensors and transformers."""

import json
import re

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from leadout.checkpoints.locate import locate
from leadout.models.precision import Conversion
from support import exports, tiny
from support.exports import PROJECTIONS, same_bytes, tensors_of
from support.harness import GRANITE, granite_folder
from support.rig import KERNELS, Rig, mean_kl, relative_error, worst_error

TOKENS = tiny.random_tokens(60)
EXPERT = "model.layers.1.mlp.experts.{}"


def make_awkward(tensors):
    """Ties, all-zero blocks, rows and experts, both zeros, and an up far larger than its gate."""
    gate, up, down = (tensors[f"{EXPERT.format(0)}.{name}.weight"] for name in PROJECTIONS)
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    down[0, :16], down[1, :16], down[2], down[3, :2] = torch.cat([ties, -ties]), 0, 0, -0.0
    down[4, :4] = torch.tensor([448, 17, 19, -21]) / 128
    gate *= torch.logspace(-7, 0, len(gate))[:, None].to(gate)
    up *= 8
    for name in PROJECTIONS:
        tensors[f"{EXPERT.format(1)}.{name}.weight"].zero_()


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("width", [64, 48], ids=["native", "too narrow for the kernels"])
def test_the_bytes_are_those_of_compressed_tensors(tmp_path, report, format, dtype, width):
    source = tiny.write_model(tmp_path / "a", dtype=dtype, moe_intermediate_size=width)
    tiny.edit_tensors(source, make_awkward)
    record = report("quantize", source, "b", "--format", format, "--layers", "1")
    expected = tensors_of(source)
    for module in map(EXPERT.format, range(8)):
        weights = [expected.pop(f"{module}.{name}.weight") for name in PROJECTIONS]
        expected |= exports.compress_mlp(module, *weights, format)
    found = tensors_of(tmp_path / "b")
    assert found.keys() == expected.keys()
    assert [name for name in found if not same_bytes(found[name], expected[name])] == []
    assert all(tensor.float().isfinite().all() for tensor in found.values())
    assert record["changes"]["checkpoint_bytes"] == sum(t.nbytes for t in found.values())
    assert record["changes"]["quantized_matrices"] == 24


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_leadout_gives_the_logits_of_quantising_at_load(tmp_path, tiny_model, report, family):
    report("quantize", tiny_model(family), "b")
    exports.check_config_fits_tensors(tmp_path / "b")
    at_load = Rig(tiny_model(family), KERNELS[0], conversion=Conversion("nvfp4"))
    assert torch.equal(Rig(tmp_path / "b", KERNELS[0]).logits(TOKENS), at_load.logits(TOKENS))


@pytest.mark.parametrize(
    ("family", "format", "linear_experts"),
    [
        ("llama", "nvfp4", False),
        ("llama", "8bit", False),
        ("laguna", "fp8", False),
        ("qwen3_moe", "fp8", False),
        ("laguna", "nvfp4", True),
        ("granitemoe", "nvfp4", True),
        ("granitemoe", "fp8", True),
    ],
)
def test_transformers_loads_it(tmp_path, unrouted_model, report, family, format, linear_experts):
    report("quantize", unrouted_model(family), "b", "--format", format, "--layers", "1-2")
    found = exports.logits_of(exports.load(tmp_path / "b", linear_experts=linear_experts), TOKENS)
    assert worst_error(found, Rig(tmp_path / "b").logits(TOKENS)) < 0.08  # it computes in BF16


def test_transformers_own_nvfp4_experts_lack_at_most_the_global_scale(tmp_path, tiny_model, report):
    report("quantize", tiny_model(), "b")
    found = exports.load(tmp_path / "b").model.layers[1].mlp.experts.down_proj[3].detach().float()
    down = Rig(tmp_path / "b").layout.layers[1].experts.mlps[3].down.read()
    assert min(relative_error(found * s, down.dequantize()) for s in (1, down.scale)) < 0.004


def test_shards_index_and_companions(tmp_path, sharded, report):
    record, result = report("quantize", sharded, "b", "--layers", "2,4"), tmp_path / "b"
    index = json.loads((result / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {
        name: path.name for path in result.glob("*.safetensors") for name in load_file(path)
    }
    assert index["metadata"]["total_size"] == record["changes"]["checkpoint_bytes"]
    before, after = exports.files_of(sharded), exports.files_of(result)
    rewritten = re.compile(rb"layers\.[24]\.mlp\.experts\.\d|architectures")
    whole = {name for name, content in before.items() if not rewritten.search(content)}
    assert "tokenizer.json" in whole and any(name.endswith(".safetensors") for name in whole)
    assert all(before[name] in after.values() for name in whole)
    assert json.loads(after["leadout_provenance.json"]) == record
    assert record["recipe"] == {"format": "nvfp4", "layers": "2,4", "scales": None}
    assert str(sharded.parent) not in json.dumps(record)
    config = json.loads(after["config.json"])
    del config["quantization_config"]
    assert config == json.loads(before["config.json"])


def test_quantising_in_two_steps_gives_the_tensors_of_one(tmp_path, sharded, report):
    first = report("quantize", sharded, "head", "--layers", "0-2")
    assert "Copying layer 0 as it is" in report.log
    second = report("quantize", "head", "tail")
    assert (second["recipe"]["layers"], second["source"]["provenance"]) == ("3-4", first)
    report("quantize", sharded, "all")
    found, expected = tensors_of(tmp_path / "tail"), tensors_of(tmp_path / "all")
    assert found.keys() == expected.keys()
    assert all(same_bytes(found[name], expected[name]) for name in found)
    exports.check_config_fits_tensors(tmp_path / "tail")


@pytest.mark.real_model
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_real_granite(tmp_path, report, format):
    """Its first two layers as a model of their own, of which the second is quantised."""
    real, source = granite_folder(), tmp_path / "a"
    source.mkdir()
    with safe_open(real / "model.safetensors", "pt") as file:
        names = [n for n in list(file.keys()) if "layers" not in n or int(n.split(".")[2]) < 2]
        tensors = {name: file.get_tensor(name) for name in names}
    save_file(tensors, source / "model.safetensors")
    (source / "config.json").write_bytes((real / "config.json").read_bytes())
    tiny.edit_config(source, num_hidden_layers=2)
    report("quantize", source, "b", "--format", format, "--layers", "1")

    module, found = "model.layers.1.block_sparse_moe", tensors_of(tmp_path / "b")
    stacks = (tensors.pop(f"{module}.{name}_linear.weight") for name in ("input", "output"))
    for index, (inward, down) in enumerate(zip(*stacks, strict=True)):
        tensors |= exports.compress_mlp(f"{module}.experts.{index}", *inward.chunk(2), down, format)
    assert found.keys() == tensors.keys()
    assert [name for name in found if not same_bytes(found[name], tensors[name])] == []
    tokens = locate(GRANITE).tokenizer().encode("def main():\n    print(", add_special_tokens=True)
    theirs = exports.logits_of(exports.load(tmp_path / "b", linear_experts=True), tokens)
    assert mean_kl(theirs, Rig(tmp_path / "b").logits(tokens)) < 0.01
