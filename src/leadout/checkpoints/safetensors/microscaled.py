"""MLX's NVFP4, MXFP4 and MXFP8: small floats in words, with a byte of scale for each block."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch

from leadout.checkpoints.claims import Claims
from leadout.checkpoints.safetensors.affine import code_bits
from leadout.checkpoints.safetensors.matrices import finite_fp8
from leadout.checkpoints.stored import E4M3_NAN, StoredMatrix, damaged, read_vector
from leadout.checkpoints.tensors import MAPPED, Reading, StoredTensor
from leadout.quant.bits import unpack_bits
from leadout.quant.formats import E2M1_VALUES, E4M3_MAX, FORMATS, Precision
from leadout.quant.ggml import unsplit
from leadout.quant.matrices import BlockMatrix, GgmlMatrix, Matrix

# By the bits of a code and the weights of a block.
_MODES = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}
_E8M0_NAN = 0xFF


@dataclass(frozen=True, slots=True, kw_only=True)
class MicroscaledMatrix(StoredMatrix):
    """`values` are bytes."""

    scales: StoredTensor
    mode: str
    # Of stacked experts in NVFP4: each one's largest weight, and which of them this is.
    peaks: StoredTensor | None = None
    expert: int = 0

    @property
    def precision(self) -> Precision:
        return "fp8" if self.mode == "mxfp8" else FORMATS[self.mode].precision

    @property
    def type_name(self) -> str:
        return self.mode

    @property
    def is_low_bit(self) -> bool:
        return self.mode != "mxfp8"

    @property
    def shape(self) -> tuple[int, int]:
        *rows, width = self.values.shape
        return math.prod(rows), width * (2 if self.is_low_bit else 1)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    @property
    def memory_bytes(self) -> int:
        """A back end may widen MXFP8's scales to FP32."""
        return self.nbytes + (0 if self.is_low_bit else 3 * self.scales.nbytes)

    def rows(self, start: int, stop: int) -> Self:
        values, scales = self.values.rows(start, stop), self.scales.rows(start, stop)
        expert = self.expert + start // self.values.shape[-2]
        return replace(self, values=values, scales=scales, expert=expert)

    def read(self, reading: Reading = MAPPED) -> Matrix:
        codes, scales = self.values.read(reading), self.scales.read(reading)
        if scales.numpy().max() >= (E4M3_NAN if self.mode == "nvfp4" else _E8M0_NAN):
            raise damaged(self.scales, "holds a scale that is negative or not finite")
        if self.mode == "mxfp8":
            codes = finite_fp8(self.values, codes.view(torch.float8_e4m3fn))
            return BlockMatrix("fp8", codes, scales.view(torch.float8_e8m0fnu))
        if self.mode == "mxfp4":
            halves = unsplit(unpack_bits(codes, 4).view(scales.numel(), -1), 16, 4)
            blocks = torch.cat([scales.view(-1, 1), halves], 1)
            return GgmlMatrix("mxfp4", blocks.view(len(codes), -1))
        largest = E4M3_MAX * E2M1_VALUES[-1]
        peak = float(read_vector(self.peaks)[self.expert]) if self.peaks else largest
        return BlockMatrix("nvfp4", codes, scales.view(torch.float8_e4m3fn), peak / largest)


def claim_microscaled(claims: Claims, module: str, shape: tuple[int, ...]) -> MicroscaledMatrix:
    words = claims.claim(f"{module}.weight", (torch.uint32,))
    scales = claims.claim(f"{module}.scales", (torch.uint8,))
    (*rows, inputs), bits = shape, code_bits(claims, words, words.shape, shape)
    modes = {(each, (*rows, inputs // block)): mode for (each, block), mode in _MODES.items()}
    if not (mode := modes.get((bits, scales.shape))):
        raise claims.unsupported(scales, "has the shape of none of NVFP4, MXFP4 and MXFP8")
    is_stacked_nvfp4 = mode == "nvfp4" and len(rows) == 2
    return MicroscaledMatrix(
        replace(words, dtype=torch.uint8, shape=(*rows, inputs * bits // 8)),
        scales=scales,
        mode=mode,
        peaks=claims.optional(f"{module}.global_scale", rows[0]) if is_stacked_nvfp4 else None,
    )
