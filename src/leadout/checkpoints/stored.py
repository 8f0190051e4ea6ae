"""A matrix on disk, and how it is read into memory."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from leadout.checkpoints.tensors import MAPPED, Reading, StoredTensor
from leadout.errors import CheckpointError
from leadout.quant.formats import CODE_BITS, FORMATS, Precision
from leadout.quant.matrices import BlockMatrix, FloatMatrix, Matrix

E4M3_NAN = 0x7F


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
    def is_low_bit(self) -> bool:
        """Whether its codes have four bits or fewer."""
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

    def loaded_bytes(self, target: str | None) -> int:
        """Its size in one of `FORMATS`, or as it is read."""
        return FORMATS[target].loaded_bytes(math.prod(self.shape)) if target else self.memory_bytes

    def rows(self, start: int, stop: int) -> Self:
        block_scales = self.block_scales and self.block_scales.rows(start, stop)
        return replace(self, values=self.values.rows(start, stop), block_scales=block_scales)

    def read(self, reading: Reading = MAPPED) -> Matrix:
        values = self.values.read(reading)
        if self.block_scales is None or self.global_scale is None:
            return FloatMatrix(values)
        block_scales = self.block_scales.read(reading)
        if block_scales.view(torch.uint8).numpy().max() >= E4M3_NAN:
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
