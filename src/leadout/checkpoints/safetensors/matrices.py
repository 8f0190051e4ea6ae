"""Matrices in FP8 and in packed integers, whose scales each cover a tile."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from leadout.checkpoints.stored import E4M3_NAN, StoredMatrix, damaged, read_vector
from leadout.checkpoints.tensors import MAPPED, Reading, StoredTensor
from leadout.quant.formats import INT8_BLOCK, Precision
from leadout.quant.matrices import BlockMatrix, Matrix, half_range_factor


@dataclass(frozen=True, slots=True, kw_only=True)
class _TiledMatrix(StoredMatrix):
    """Codes with a floating-point multiplier for each tile. The last tiles may be short."""

    scales: StoredTensor
    # Rows and columns.
    tile: tuple[int, int]
    # Where `values` begins in the matrix that `scales` covers.
    first_row: int = 0

    @property
    def nbytes(self) -> int:
        tiles = math.ceil(self.shape[0] / self.tile[0]) * math.ceil(self.shape[1] / self.tile[1])
        return self.values.nbytes + tiles * self.scales.dtype.itemsize

    def rows(self, start: int, stop: int) -> Self:
        return replace(self, values=self.values.rows(start, stop), first_row=self.first_row + start)

    def _spread(self, scales: Tensor, block: int) -> Tensor:
        """From a scale for each tile to one for each `block` weights of each row."""
        (outputs, inputs), (height, width) = self.shape, self.tile
        tiles = scales.numpy().reshape(-1, math.ceil(inputs / width))
        rows = tiles[np.arange(self.first_row, self.first_row + outputs) // height]
        return torch.from_numpy(rows.take(np.arange(0, inputs, block) // width, axis=1))


@dataclass(frozen=True, slots=True, kw_only=True)
class Fp8Matrix(_TiledMatrix):
    @property
    def precision(self) -> Precision:
        return "fp8"

    @property
    def memory_bytes(self) -> int:
        return self.values.nbytes + self.values.nbytes // self._block * 4

    @property
    def _block(self) -> int:
        return math.gcd(self.shape[1], self.tile[1])

    def read(self, reading: Reading = MAPPED) -> Matrix:
        codes = finite_fp8(self.values, self.values.read(reading))
        return BlockMatrix("fp8", codes, self._spread(read_vector(self.scales), self._block))


@dataclass(frozen=True, slots=True, kw_only=True)
class IntegerMatrix(_TiledMatrix):
    """compressed-tensors' `pack-quantized`: offset binary, from the low bits of each int32 up."""

    bits: int

    @property
    def precision(self) -> Precision:
        return "int4" if self.bits == 4 else "8bit"

    @property
    def shape(self) -> tuple[int, int]:
        *rows, words = self.values.shape
        return math.prod(rows), words * 32 // self.bits

    @property
    def memory_bytes(self) -> int:
        return self.values.nbytes + math.prod(self.shape) // INT8_BLOCK * self.scales.dtype.itemsize

    def read(self, reading: Reading = MAPPED) -> Matrix:
        codes = self.values.read(reading).view(torch.uint8)
        if self.bits == 8:
            codes = torch.from_numpy((codes.numpy() ^ 0x80).view(np.int8))
        scales, scale = read_vector(self.scales), 1.0
        if self.scales.dtype == torch.bfloat16:
            scales /= (scale := half_range_factor(scales))
        if self.scales.dtype != torch.float32:
            scales = scales.half()
        return BlockMatrix(self.precision, codes, self._spread(scales, INT8_BLOCK), scale)


def finite_fp8(stored: StoredTensor, codes: Tensor) -> Tensor:
    bits = codes.view(torch.uint8).numpy()
    if bits.max() == 0xFF or bits.view(np.int8).max() == E4M3_NAN:
        raise damaged(stored, "holds a weight that is not finite")
    return codes
