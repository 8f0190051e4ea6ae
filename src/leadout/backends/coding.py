"""The kinds of matrix that a GPU's kernels tell apart."""

import math
from typing import NamedTuple

import torch

from leadout.quant.formats import AFFINE_BITS
from leadout.quant.matrices import AffineMatrix, FloatMatrix, GgmlMatrix, Matrix

# Longer blocks are read as several of this length.
LONGEST_BLOCK = 128
# The bits of each kind of `AffineMatrix`. One without `offsets` has zero points.
AFFINE_KINDS = {f"affine{bits}": bits for bits in AFFINE_BITS}


class Coding(NamedTuple):
    """All that decides which kernel reads a matrix."""

    # A precision, "bf16", a key of `AFFINE_KINDS`, or a key of `KEPT_FORMATS`,
    # which then decides all the rest.
    kind: str
    block: int = LONGEST_BLOCK
    scale_type: torch.dtype = torch.float32
    offsets: bool = False
    # With an input scale. Its codes then stay in the order that the FP4 tensor cores read.
    w4a4: bool = False


def coding_of(matrix: Matrix) -> Coding:
    if isinstance(matrix, FloatMatrix):
        return Coding("bf16")
    if isinstance(matrix, GgmlMatrix):
        return Coding(matrix.kind)
    if isinstance(matrix, AffineMatrix):
        kind, offsets = f"affine{matrix.bits}", not matrix.has_zero_points
        return Coding(kind, matrix.group, matrix.scales.dtype, offsets)
    return Coding(
        matrix.precision,
        math.gcd(matrix.block, LONGEST_BLOCK),
        matrix.block_scales.dtype,
        matrix.offsets is not None,
        matrix.input_scale is not None,
    )
