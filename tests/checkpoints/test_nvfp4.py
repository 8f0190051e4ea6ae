"""NVFP4 against compressed-tensors: converting, and reading both layouts."""

import re

import pytest
import torch

from leadout.cli.main import main
from leadout.errors import CheckpointError
from leadout.models.precision import Conversion
from leadout.quant import quantize
from leadout.quant.matrices import FloatMatrix
from support import judges, tiny
from support.rig import BACKENDS, KERNELS, Rig, make_backend, relative_error

TOKENS = tiny.random_tokens(60)
MODULE = "model.layers.1.mlp.experts.3.up_proj"


def awkward_weights(dtype):
    """Outliers, exact ties, tiny and all-zero blocks, and both zeros."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(70, 256, generator=generator) * torch.logspace(-7, -0.5, 70)[:, None]
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    weight[0, :16], weight[1, :16], weight[2, :2] = torch.cat([ties, -ties]), 0, -0.0
    return weight.to(dtype)


def same_bytes(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_conversion_gives_the_same_bytes(backend, dtype):
    backend, weight = make_backend(backend), awkward_weights(dtype)
    matrix, expected = FloatMatrix(weight), judges.compress(weight)
    global_scale = quantize.nvfp4_global_scale(backend.converter.peak_magnitude(matrix), dtype)
    found = backend.converter.to_nvfp4(matrix, global_scale)
    assert global_scale == expected["weight_global_scale"].item()
    assert same_bytes(found.block_scales, expected["weight_scale"])
    assert same_bytes(found.codes, expected["weight_packed"])

    found, expected = backend.converter.to_int8(matrix), quantize.to_int8(matrix)
    assert same_bytes(found.codes, expected.codes)
    assert same_bytes(found.block_scales, expected.block_scales)
    assert relative_error(found.dequantize()[30:], weight.float()[30:]) < 0.007


@pytest.mark.parametrize("size", [0, 0.001])
def test_faint_fp16_weights_survive(size):
    weight = (awkward_weights(torch.float32)[60:] * size).half()
    global_scale = quantize.nvfp4_global_scale(float(weight.abs().max()), torch.float16)
    found = quantize.to_nvfp4(FloatMatrix(weight), global_scale).dequantize()
    assert (found - weight).norm() <= 0.12 * weight.float().norm()


def write_quantized(folder, layout):
    """Layer 1's experts in NVFP4, layer 2's as they were. Gate and up have different scales."""

    def edit(tensors):
        for name in [name for name in tensors if ".1.mlp.experts." in name and "_proj" in name]:
            module = name.removesuffix(".weight")
            packed = judges.compress(tensors.pop(name), stretch=4 if "up_proj" in name else 1)
            codes, scales = packed["weight_packed"], packed["weight_scale"]
            divisor = packed["weight_global_scale"]
            # Without its global scale, a weight is exact in the BF16 that decompress returns.
            unscaled = judges.decompress({**packed, "weight_global_scale": torch.ones(1)})
            stored = {
                "plain": {"weight": unscaled.float() / divisor},
                "compressed-tensors": {
                    "weight_packed": codes,
                    "weight_scale": scales,
                    "weight_global_scale": divisor.reshape(()),
                    "input_global_scale": torch.tensor([torch.inf]),
                },
                "modelopt": {
                    "weight": codes,
                    "weight_scale": scales,
                    "weight_scale_2": 1 / divisor,
                    "input_scale": torch.tensor(1.0),
                },
            }[layout]
            tensors.update({f"{module}.{key}": value for key, value in stored.items()})

    tiny.edit_tensors(tiny.write_model(folder), edit)
    return folder


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_a_mixed_checkpoint_equals_its_decompressed_weights(tmp_path, layout):
    with torch.no_grad():
        plain = tiny.judge(write_quantized(tmp_path / "plain", "plain"))
        expected = plain(torch.tensor([TOKENS])).logits[0]
    folder = write_quantized(tmp_path / layout, layout)
    assert relative_error(Rig(folder, cache_dtype=torch.float32).logits(TOKENS), expected) < 1e-4
    assert relative_error(Rig(folder, KERNELS[0]).logits(TOKENS), expected) < 0.03


def test_auto_precision_follows_the_experts(tmp_path, tiny_model):
    stored, plain = Rig(write_quantized(tmp_path, "modelopt")).layout, Rig(tiny_model()).layout
    assert Conversion.choose(stored, None, "auto") == Conversion(None, "8bit")
    assert Conversion.choose(stored, None, "checkpoint") == Conversion(None, None)
    assert Conversion.choose(plain, None, "auto") == Conversion(None, None)
    assert Conversion.choose(plain, "nvfp4", "auto") == Conversion("nvfp4", "8bit")


def test_one_mlp_may_mix_formats(tmp_path):
    def quantize_up_alone(tensors):
        packed = judges.compress(tensors.pop(f"{MODULE}.weight"))
        tensors.update({f"{MODULE}.{key}": value for key, value in packed.items()})

    tiny.edit_tensors(tiny.write_model(tmp_path), quantize_up_alone)
    rig = Rig(tmp_path, KERNELS[0])
    assert relative_error(rig.logits(TOKENS), Rig(tmp_path).logits(TOKENS)) < 0.01
    assert torch.equal(rig.logits(TOKENS, 1), rig.logits(TOKENS))


@pytest.mark.parametrize(
    ("suffix", "value", "message"),
    [
        ("weight_scale", None, "lacks the tensor {name};"),
        ("weight_global_scale", None, "lacks the tensor {name};"),
        ("weight_global_scale", torch.inf, "{name} in .* is inf, but a scale must be finite"),
        ("weight_global_scale", 0.0, "{name} in .* is 0.0"),
        ("weight_scale", torch.nan, "{name} in .* negative or not finite"),
        ("weight_scale", -1.0, "{name} in .* negative or not finite"),
    ],
)
def test_a_bad_scale_is_named(tmp_path, suffix, value, message):
    name = f"{MODULE}.{suffix}"
    tiny.edit_tensors(
        write_quantized(tmp_path, "compressed-tensors"),
        lambda tensors: (
            tensors.pop(name) if value is None else tensors[name].view(-1)[-1].fill_(value)
        ),
    )
    with pytest.raises(CheckpointError, match=message.format(name=name)):
        Rig(tmp_path, KERNELS[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_weight_that_is_not_finite_is_not_converted(tmp_path, backend):
    name = f"{MODULE}.weight"
    tiny.edit_tensors(
        tiny.write_model(tmp_path), lambda tensors: tensors[name][9, 5].fill_(torch.nan)
    )
    with pytest.raises(CheckpointError, match=f"{name} in .* not finite"):
        Rig(tmp_path, backend, conversion=Conversion("nvfp4"))


def test_modelopts_mixed_precision_with_a_quantised_head(tmp_path, capsys):
    folder, layers = write_quantized(tmp_path, "modelopt"), {}
    before = Rig(folder, cache_dtype=torch.float32)

    def quantize_more(tensors):
        for name in [name for name in tensors if name.endswith("weight")]:
            module = name.removesuffix(".weight")
            if tensors[name].dtype == torch.uint8:
                layers[
                    re.sub(r"\.\d+\.\w+_proj$", "", module) if ".experts." in module else module
                ] = {"quant_algo": "W4A16_NVFP4"}
            elif name.endswith("o_proj.weight"):
                scale = tensors[name].float().abs().max() / 448
                tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
                tensors |= {f"{module}.weight_scale": scale, f"{module}.input_scale": scale + 1}
                layers[module] = {"quant_algo": "FP8"}
        head = judges.compress(tensors["lm_head.weight"])
        tensors["lm_head.weight"], tensors["lm_head.weight_scale"] = (
            head["weight_packed"],
            head["weight_scale"],
        )
        tensors["lm_head.weight_scale_2"] = 1 / head["weight_global_scale"]
        layers["lm_head"] = {"quant_algo": "W4A16_NVFP4"}

    tiny.edit_tensors(folder, quantize_more)
    settings = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
    }
    tiny.edit_config(folder, quantization_config=settings)
    after, tokens = Rig(folder, cache_dtype=torch.float32), tiny.random_tokens(8)
    assert after.layout.head.is_nvfp4 and after.layout.layers[0].attention.output.precision == "fp8"
    assert 0.02 < relative_error(after.logits(tokens), before.logits(tokens)) < 0.2
    assert main(["doctor", str(folder)]) == 0
    del layers["lm_head"]
    tiny.edit_config(folder, quantization_config=settings)
    assert main(["doctor", str(folder)]) == 1
    assert "add them to `quantized_layers`" in " ".join(capsys.readouterr().out.split())
