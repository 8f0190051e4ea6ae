"""Matrices on disk in safetensors, and how each format is read into memory."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from leadout.checkpoints.tensors import MAPPED, Reading, StoredTensor
from leadout.errors import CheckpointError
from leadout.quant.formats import CODE_BITS, INT8_BLOCK, Precision
from leadout.quant.matrices import BlockMatrix, FloatMatrix, Matrix

_E4M3_NAN = 0x7F


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """`values` alone, or NVFP4 codes with both their scales. Other formats are subclasses."""

    values: StoredTensor
    block_scales: StoredTensor | None = None
    global_scale: StoredTensor | None = None
    # compressed-tensors stores the reciprocal of what ModelOpt does.
    global_scale_divides: bool = False
    # For W4A4. It follows the same convention as the global scale.
    input_scale: StoredTensor | None = None

    @property
    def precision(self) -> Precision | None:
        """What `read` gives, once widened. `None` is floating point."""
        return None if self.block_scales is None else "nvfp4"

    @property
    def type_name(self) -> str:
        """The format in memory, as a user would call it."""
        return self.precision or str(self.values.dtype).removeprefix("torch.")

    @property
    def is_quantized(self) -> bool:
        return self.precision is not None

    @property
    def is_four_bit(self) -> bool:
        return self.precision is not None and CODE_BITS[self.precision] == 4

    @property
    def is_nvfp4(self) -> bool:
        return self.precision == "nvfp4"

    @property
    def shape(self) -> tuple[int, int]:
        *rows, width = self.values.shape
        return math.prod(rows), width * (1 if self.block_scales is None else 2)

    @property
    def nbytes(self) -> int:
        """On disk."""
        return self.values.nbytes + (self.block_scales.nbytes if self.block_scales else 0)

    @property
    def memory_bytes(self) -> int:
        """The size of what `read` gives."""
        return self.nbytes

    @property
    def widened_bytes(self) -> int:
        """The size on a back end that has no kernels for a `GgmlMatrix`."""
        return self.memory_bytes

    @property
    def stored_block(self) -> int:
        """A part that does not end on a multiple of so many inputs is widened."""
        return 1

    def rows(self, start: int, stop: int) -> Self:
        block_scales = self.block_scales and self.block_scales.rows(start, stop)
        return replace(self, values=self.values.rows(start, stop), block_scales=block_scales)

    def read(self, reading: Reading = MAPPED) -> Matrix:
        values = self.values.read(reading)
        if self.block_scales is None or self.global_scale is None:
            return FloatMatrix(values)
        block_scales = self.block_scales.read(reading)
        if block_scales.view(torch.uint8).numpy().max() >= _E4M3_NAN:
            raise damaged(self.block_scales, "holds a scale that is negative or not finite")
        scale = read_scale(self.global_scale)
        return BlockMatrix(
            "nvfp4", values, block_scales, 1 / scale if self.global_scale_divides else scale
        )

    def read_input_scale(self) -> float | None:
        """As `BlockMatrix.input_scale`."""
        if self.input_scale is None:
            return None
        scale = read_scale(self.input_scale)
        return scale if self.global_scale_divides else 1 / scale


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
        codes = self.values.read(reading)
        bits = codes.view(torch.uint8).numpy()
        if bits.max() == 0xFF or bits.view(np.int8).max() == _E4M3_NAN:
            raise damaged(self.values, "holds a weight that is not finite")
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
            # With the largest at the top of FP16's range, FP16 holds 32 octaves of BF16 exactly.
            scale = math.ldexp(1, max(math.frexp(float(scales.abs().max()))[1] - 15, -126))
            scales /= scale
        if self.scales.dtype != torch.float32:
            scales = scales.half()
        return BlockMatrix(self.precision, codes, self._spread(scales, INT8_BLOCK), scale)


def read_scale(stored: StoredTensor) -> float:
    scale = float(stored.read())
    if not math.isfinite(scale) or scale <= 0:
        raise damaged(stored, f"is {scale}, but a scale must be finite and positive")
    return scale


def read_vector(stored: StoredTensor) -> Tensor:
    vector = stored.read().to(torch.float32, copy=True)
    if not np.isfinite(vector.numpy()).all():
        raise damaged(stored, "holds a value that is not finite")
    return vector


def damaged(stored: StoredTensor, fault: str) -> CheckpointError:
    return CheckpointError(
        f"{stored.name} in {stored.path} {fault}; download or export the checkpoint again"
    )
