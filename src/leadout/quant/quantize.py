"""Quantising a matrix, in plain PyTorch. A back end's own code gives the same bytes.

NVFP4 and FP8 follow compressed-tensors step for step, since every step decides some ties.
"""

import math

import torch

from leadout.quant.formats import E4M3_MAX, INT8_BLOCK, NVFP4_BLOCK
from leadout.quant.matrices import BlockMatrix, FloatMatrix

_E2M1_MAX = 6.0
# Halfway between neighbouring E2M1 values; a tie goes to the even code.
_TIES_DOWN = (0.25, 1.25, 2.5, 5.0)
_TIES_UP = (0.75, 1.75, 3.5)


def nvfp4_global_scale(peak: float, dtype: torch.dtype) -> float:
    """The divisor that puts the largest block scale at E4M3's maximum."""
    scale = float(E4M3_MAX * _E2M1_MAX / torch.tensor(peak, dtype=dtype))
    if math.isfinite(scale):
        return scale
    # FP16 overflows for a peak under 0.04. A scale of 1 would round such weights to nothing.
    wide = float(E4M3_MAX * _E2M1_MAX / torch.tensor(peak, dtype=torch.float32))
    return wide if math.isfinite(wide) else 1.0


def to_nvfp4(matrix: FloatMatrix, global_scale: float) -> BlockMatrix:
    blocks = torch.unflatten(matrix.values, 1, (-1, NVFP4_BLOCK))
    steps = blocks.abs().amax(-1) / _E2M1_MAX
    scales = (steps.float() * global_scale).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn).float()
    scales[scales == 0] = 0.125
    scaled = (blocks.float() / (scales / global_scale)[..., None]).flatten(1)
    size = scaled.abs()
    codes = (scaled < 0).to(torch.uint8) << 3
    for down in _TIES_DOWN:
        codes += size > down
    for up in _TIES_UP:
        codes += size >= up
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    return BlockMatrix("nvfp4", packed, scales.to(torch.float8_e4m3fn), 1 / global_scale)


def to_int8(matrix: FloatMatrix) -> BlockMatrix:
    blocks = torch.unflatten(matrix.values.float(), 1, (-1, INT8_BLOCK))
    scales = (blocks.abs().amax(-1) / 127).clamp(max=torch.finfo(torch.float16).max).half()
    divisors = torch.where(scales == 0, 1, scales).float()
    codes = (blocks / divisors[..., None]).clamp(-127, 127).round().to(torch.int8)
    return BlockMatrix("8bit", codes.flatten(1), scales)


def to_fp8(matrix: FloatMatrix) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 codes, and a scale for each row. The arithmetic stays in the matrix's own type."""
    scales = matrix.values.abs().amax(-1, keepdim=True) / E4M3_MAX
    scales[scales == 0] = torch.finfo(scales.dtype).eps
    return (matrix.values / scales).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scales
