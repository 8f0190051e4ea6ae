"""Checkpoints in other tools' formats: MLX's by mlx-lm itself, and AWQ's and GPTQ's."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from support import tiny

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def to_mlx(source, folder, **options):
    """`options` are those of `mlx_lm.convert`, such as `q_bits`."""
    from mlx_lm.convert import convert

    convert(str(source), str(folder), **{"quantize": True} | options)
    return folder


def mlx_logits(folder, tokens):
    """From mlx-lm's model, in FP32. Widening its weights first is exact, and far faster."""
    import mlx.core as mx
    from mlx_lm.utils import dequantize_model, load_model

    model = load_model(folder)[0]
    model.set_dtype(mx.float32)
    is_affine = json.loads((folder / "config.json").read_text())["quantization"]["mode"] == "affine"
    model = dequantize_model(model) if is_affine else model
    model.set_dtype(mx.float32)
    return torch.from_numpy(np.array(model(mx.array([tokens]))[0].astype(mx.float32)))


def words(codes, bits):
    """The last dimension as one stream of bits, written out one bit at a time."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return torch.from_numpy(np.packbits(stream, -1, bitorder="little").copy().view(np.int32))


def to_zero_points(folder, packing, *, bits=4, group=32, dtype=torch.float16, settings=None):
    """Rewrites a checkpoint's projections, and returns the weights that they then stand for."""
    tensors, exact = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        module, weights = name.removesuffix(".weight"), tensors[name].float()
        if packing == "awq" and len(weights) % 8:
            continue
        del tensors[name]
        groups = weights.view(len(weights), -1, group if group > 0 else weights.shape[1])
        low, high, most = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0), 2**bits - 1
        scales = ((high - low) / most).to(dtype)
        zeros = (-low / scales).round().clamp(0, most).long()
        zeros[::5, 0] = 0  # which GPTQ's first convention stores as its largest code
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, most).long()
        exact[name] = ((codes - zeros[..., None]) * scales.float()[..., None]).flatten(1)
        parts = _PACKERS[packing](codes.flatten(1), scales, zeros, bits)
        tensors |= {f"{module}.{key}": part.contiguous() for key, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    declared = {"bits": bits, "group_size": group} | _SETTINGS[packing] | (settings or {})
    tiny.edit_config(folder, quantization_config=declared)
    return exact


def _awq(codes, scales, zeros, bits):
    def shuffled(numbers):
        return words(numbers.T.reshape(numbers.shape[1], -1, 8)[..., AWQ_ORDER].flatten(1), bits)

    return {"qweight": shuffled(codes), "qzeros": shuffled(zeros), "scales": scales.T}


def _gptq_v2(codes, scales, zeros, bits):
    index = torch.arange(codes.shape[1]).int() // (codes.shape[1] // scales.shape[1])
    parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits), "scales": scales.T}
    return parts | {"g_idx": index}


def _gptq(codes, scales, zeros, bits):
    bias = torch.zeros(len(codes), dtype=scales.dtype)
    return _gptq_v2(codes, scales, (zeros - 1) % 2**bits, bits) | {"bias": bias}


def _compressed(codes, scales, zeros, bits):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    signed = [(each - 2 ** (bits - 1)).to(torch.int8) for each in (codes, zeros)]
    return {
        "weight_packed": pack_to_int32(signed[0], bits),
        "weight_zero_point": pack_to_int32(signed[1], bits, packed_dim=0),
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape),
    }


_PACKERS = {"awq": _awq, "gptq": _gptq, "gptq_v2": _gptq_v2, "compressed": _compressed}
_SETTINGS = {
    "awq": {"quant_method": "awq", "version": "GEMM", "zero_point": True},
    "gptq": {"quant_method": "gptq", "desc_act": False, "sym": False},
    "gptq_v2": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "compressed": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["re:.*_proj$"], "weights": {"type": "int"}}},
    },
}
