"""FP8, INT4 and INT8 safetensors, written and decoded by compressed-tensors."""

import math

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from safetensors.torch import save_file

from leadout.checkpoints.catalog import Catalog
from leadout.checkpoints.locate import locate
from leadout.checkpoints.quantization import Quantization
from leadout.checkpoints.safetensors.headers import read_headers
from leadout.errors import CheckpointError
from leadout.models.describe import describe_model
from support import tiny
from support.rig import KERNELS, Rig, relative_error, worst_error

SCHEMES = {
    "tile": {"type": "float", "strategy": "block", "block_structure": [128, 128]},
    "small tile": {"type": "float", "strategy": "block", "block_structure": [48, 32]},
    "row": {"type": "float", "strategy": "channel"},
    "matrix": {"type": "float", "strategy": "tensor"},
    "int4": {"num_bits": 4, "strategy": "group", "group_size": 32},
    "wide int4": {"num_bits": 4, "strategy": "group", "group_size": 128},
    "int8": {"num_bits": 8, "strategy": "group", "group_size": 64},
}


def compress(weight, scheme, dtype=torch.bfloat16):
    """The stored tensors by their suffixes, and the weights that they stand for."""
    args = QuantizationArgs(**SCHEMES[scheme])
    (outputs, inputs), weight = weight.shape, weight.float()
    height, width = args.block_structure or (1, args.group_size or inputs)
    shape = (1,) if scheme == "matrix" else (math.ceil(outputs / height), math.ceil(inputs / width))
    largest = 448 if args.type == "float" else 2 ** (args.num_bits - 1)
    spread = 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(0))
    scale = (weight.abs().max() / largest * spread).to(dtype)
    codes = quantize(weight, scale.float(), None, args, dtype=args.pytorch_dtype())
    exact = dequantize(codes, scale.float(), args=args, dtype=torch.float32)
    if args.type == "float":
        return {"weight": codes.contiguous(), "weight_scale": scale}, exact
    packed = {"weight_packed": pack_to_int32(codes, args.num_bits), "weight_scale": scale}
    return packed | {"weight_shape": torch.tensor(weight.shape)}, exact


def claim(folder, tensors, *shape):
    save_file({f"m.{name}": t for name, t in tensors.items()}, folder / "model.safetensors")
    catalog = Catalog("the model", read_headers(folder), Quantization([(48, 32)]))
    matrix = catalog.matrix("m", *shape)
    catalog.finish()
    return matrix


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_are_read_without_loss(tmp_path, scheme, dtype):
    # The last tiles are short, and the scales lie among FP16's subnormals.
    weight = torch.randn(192, 384, generator=torch.Generator().manual_seed(0)) * 1e-6
    tensors, exact = compress(weight, scheme, dtype)
    stored = claim(tmp_path, tensors, 192, 384)
    matrix = stored.read()
    assert torch.equal(matrix.dequantize(), exact)
    assert stored.memory_bytes == matrix.nbytes
    assert stored.is_low_bit == ("int4" in scheme)
    assert torch.equal(stored.rows(20, 190).rows(80, 150).read().dequantize(), exact[100:170])
    assert torch.equal(matrix.part(slice(5, 9), slice(96, 288)).dequantize(), exact[5:9, 96:288])


def test_a_scale_that_is_named_inverse_multiplies_too(tmp_path):
    tensors, exact = compress(torch.randn(256, 160), "tile")
    tensors["weight_scale_inv"] = tensors.pop("weight_scale")
    assert torch.equal(claim(tmp_path, tensors, 256, 160).read().dequantize(), exact)


@pytest.mark.parametrize(
    ("schemes", "quantization"),
    [
        (("int4", "int8"), {"format": "pack-quantized"}),
        (("tile", "row"), {"format": "float-quantized"}),
        (("small tile",) * 2, {"quant_method": "fp8", "weight_block_size": [48, 32]}),
    ],
)
def test_logits_match_transformers_on_the_decoded_weights(tmp_path, schemes, quantization):
    written = (tiny.write_model(tmp_path / name, dtype=torch.float32) for name in "ab")
    folder, plain = map(tiny.choose_every_expert, written)
    decoded = {}

    def pack(tensors):
        for name in [name for name in tensors if ".experts." in name and "_proj" in name]:
            parts, decoded[name] = compress(tensors.pop(name), schemes["layers.2" in name])
            tensors.update({name.replace("weight", part): t for part, t in parts.items()})

    tiny.edit_tensors(folder, pack)
    tiny.edit_config(folder, quantization_config=quantization)
    tiny.edit_tensors(plain, lambda tensors: tensors.update(decoded))
    tokens = tiny.random_tokens(2 * tiny.WINDOW)
    with torch.no_grad():
        expected = tiny.judge(plain)(torch.tensor([tokens])).logits[0]
    assert describe_model(locate(str(folder))).layers[1].experts.mlps[0].up.is_quantized
    assert relative_error(Rig(folder, cache_dtype=torch.float32).logits(tokens), expected) < 1e-4
    assert worst_error(Rig(folder, KERNELS[0]).logits(tokens), expected) < 0.03


@pytest.mark.parametrize(
    ("scheme", "name", "value", "message"),
    [
        ("row", "weight_scale", torch.full((64, 1), torch.inf), "weight_scale in .* not finite"),
        ("row", "weight", torch.full((64, 64), -torch.nan).to(torch.float8_e4m3fn), "not finite"),
        ("row", "weight_scale", torch.ones(64, 4), "a multiple of 32 columns"),
        ("row", "weight_scale", torch.ones(64, 0), "a multiple of 32 columns"),
        ("int4", "weight_packed", torch.ones(64, 2).int(), "codes of 2 to 8 bits"),
        ("int4", "weight_zero_point", torch.ones(64, 2).int(), "weight_zero_point in .* has shape"),
        ("int4", "weight_g_idx", torch.ones(64).int(), "m.weight_g_idx in .* reorders"),
    ],
)
def test_damage_and_other_schemes_are_named(tmp_path, scheme, name, value, message):
    tensors, _ = compress(torch.randn(64, 64), scheme)
    with pytest.raises(CheckpointError, match=message):
        claim(tmp_path, tensors | {name: value}, 64, 64).read()
