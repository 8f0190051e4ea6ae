"""GGUF tensors that are more than an array of floats."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from leadout.checkpoints.stored import StoredMatrix, damaged, read_scale
from leadout.checkpoints.tensors import MAPPED, Reading, StoredTensor
from leadout.quant.formats import GGML_FORMATS, KEPT_FORMATS, GgmlFormat, Precision
from leadout.quant.matrices import GgmlMatrix, Matrix


@dataclass(frozen=True, slots=True)
class GgufTensor(StoredTensor):
    """A quantised one is bytes, and its last dimension counts them."""

    # A key of `GGML_FORMATS`.
    kind: str | None = None
    # The head size, where the converter has put each rotary pair's rows side by side.
    interleaved: int | None = None

    @property
    def weight_shape(self) -> tuple[int, ...]:
        if self.kind is None:
            return self.shape
        return *self.shape[:-1], GGML_FORMATS[self.kind].weights_in(self.shape[-1])

    def read(self, reading: Reading = MAPPED) -> Tensor:
        rows = StoredTensor.read(self, reading)
        if self.interleaved is None:
            return rows
        heads = rows.view(-1, self.interleaved // 2, 2, self.shape[-1])
        return heads.transpose(1, 2).reshape(self.shape)


@dataclass(frozen=True, slots=True)
class TokenMap(StoredTensor):
    """GGUF's `d2t` holds token ids, where a checkpoint's holds their distance from the column."""

    def read(self, reading: Reading = MAPPED) -> Tensor:
        return StoredTensor.read(self, reading) - torch.arange(self.shape[0])


@dataclass(frozen=True, slots=True, kw_only=True)
class GgufMatrix(StoredMatrix):
    kind: str

    @property
    def precision(self) -> Precision | None:
        return self._format.precision

    @property
    def type_name(self) -> str:
        return self.kind

    @property
    def shape(self) -> tuple[int, int]:
        *rows, width = self.values.shape
        return math.prod(rows), self._format.weights_in(width)

    @property
    def is_low_bit(self) -> bool:
        return 8 * self._format.stored_bytes <= 5 * self._format.stored_weights  # with its scales

    @property
    def _format(self) -> GgmlFormat:
        return GGML_FORMATS[self.kind]

    def read(self, reading: Reading = MAPPED) -> Matrix:
        rows = self.values.read(reading)
        if not self._format.is_finite(rows):
            raise damaged(self.values, "holds a scale that is not finite")
        matrix = GgmlMatrix(self.kind, rows)
        if self.kind in KEPT_FORMATS:
            return matrix
        scale = read_scale(self.global_scale) if self.global_scale else 1.0
        return replace(matrix.widened(), scale=scale)
