"""Which of the kernels' formats holds a matrix, and the rows of bytes that it is packed from."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.cpu import _native
from leadout.backends.cpu.expert_file import Packed, Record
from leadout.backends.interface import Mlp
from leadout.errors import OptionError
from leadout.quant.formats import KEPT_FORMATS
from leadout.quant.matrices import AffineMatrix, BlockMatrix, FloatMatrix, GgmlMatrix, Matrix

_FLOAT_FORMATS = {
    torch.bfloat16: _native.Format.BFLOAT16,
    torch.float16: _native.Format.FLOAT16,
    torch.float32: _native.Format.FLOAT32,
}
# For FP16 scales without offsets, and for all other scales with the block that these then have.
_INTEGER_FORMATS = {
    "int4": (_native.Format.INT4, _native.Format.AFFINE_INT4, 32),
    "8bit": (_native.Format.INT8, _native.Format.AFFINE_INT8, 16),
}


class Packer:
    def __init__(self, runtime: _native.Runtime) -> None:
        self._runtime = runtime
        self._format = functools.cache(functools.partial(_with_codebook, runtime))

    def __call__(self, matrix: Matrix, place: NDArray[np.uint8] | None = None) -> _native.Matrix:
        """It lies at the start of `place`, if that is given."""
        if isinstance(matrix, FloatMatrix):
            return _native.pack(self._runtime, *float_rows(matrix), None, 1.0, place)
        if isinstance(matrix, GgmlMatrix):
            chosen, blocks = self._format(matrix.kind.upper()), as_bytes(matrix.blocks)
            return _native.pack(self._runtime, chosen, blocks, None, 1.0, place)
        if isinstance(matrix, AffineMatrix):
            kind = "ZERO_POINT" if matrix.has_zero_points else "OFFSET"
            chosen = _native.Format[f"{kind}{matrix.bits}_BY_{matrix.group}"]
            pairs, factor = matrix.in_halves()
            parts = as_bytes(matrix.codes), as_bytes(pairs)
            return _native.pack(self._runtime, chosen, *parts, factor, place)
        check_width(matrix.shape[1])
        chosen, scales = _format_and_scales(matrix)
        parts = as_bytes(matrix.codes), as_bytes(scales)
        return _native.pack(self._runtime, chosen, *parts, matrix.scale, place)

    def experts(self, mlps: Iterable[Mlp]) -> Iterator[Packed]:
        """As a copy on disk holds them. Each lasts until the next."""
        buffer = np.empty(0, np.uint8)
        for mlp in mlps:
            parts, end, matrices = (mlp.gate, mlp.up, mlp.down), 0, []
            # No format is wider than FP32, and pages that are not touched cost nothing.
            most = sum(4 * (m.shape[0] + _native.COLUMN_STEP) * m.shape[1] for m in parts)
            if len(buffer) < most + _native.DISK_PAGE_BYTES:
                buffer = np.empty(most + _native.DISK_PAGE_BYTES, np.uint8)
            for matrix in parts:
                packed = self(matrix, buffer[end:])
                end += len(packed.data)
                matrices.append((packed.format.name, *matrix.shape, packed.scale))
            data = buffer[: end + -end % _native.DISK_PAGE_BYTES]
            data[end:] = 0
            yield Packed(Record(len(data), self.checksum(data), matrices), data)

    def checksum(self, data: NDArray[np.uint8]) -> int:
        return _native.checksum(self._runtime, data)

    def stored(self, format: str, outputs: int, inputs: int, scale: float) -> _native.Matrix:
        """One that was packed before, and whose weights are in a store."""
        return _native.Matrix(self._runtime, self._format(format), outputs, inputs, scale)


def float_rows(matrix: FloatMatrix) -> tuple[_native.Format, NDArray[np.uint8]]:
    check_width(matrix.shape[1])
    return _FLOAT_FORMATS[matrix.values.dtype], as_bytes(matrix.values)


def as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """A view if the tensor is contiguous, else a copy."""
    # Flattened first, since a single column may have any stride.
    flat = tensor.contiguous().view(-1).view(torch.uint8)
    return flat.numpy().reshape(len(tensor), -1)


def check_width(width: int) -> None:
    if width % _native.COLUMN_STEP:
        raise OptionError(
            f"the CPU kernels need widths that are multiples of {_native.COLUMN_STEP}, and this "
            f"model has one of {width}; use --backend reference"
        )


def _with_codebook(runtime: _native.Runtime, name: str) -> _native.Format:
    chosen, format = _native.Format[name], KEPT_FORMATS.get(name.lower())
    if format and format.has_grid:
        levels, grid = torch.unique(format.codebook, return_inverse=True)
        runtime.set_codebook(chosen, levels.tolist(), as_bytes(grid.to(torch.uint8)))
    elif format and format.has_codebook:
        runtime.set_codebook(chosen, format.codebook[:, 0].tolist(), np.empty((0, 1), np.uint8))
    return chosen


def _format_and_scales(matrix: BlockMatrix) -> tuple[_native.Format, Tensor]:
    scales, offsets = matrix.block_scales, matrix.offsets

    def for_each(block: int, numbers: Tensor) -> Tensor:
        repeats = matrix.block // block
        return numbers if repeats == 1 else numbers.repeat_interleave(repeats, 1)

    if matrix.precision == "nvfp4":
        return _native.Format.NVFP4, scales
    if matrix.precision == "fp8":
        if matrix.block % 128:
            return _native.Format.FP8_BY_32, for_each(32, scales.float())
        return _native.Format.FP8_BY_128, for_each(128, scales)
    compact, affine, block = _INTEGER_FORMATS[matrix.precision]
    if scales.dtype == torch.float16 and offsets is None and matrix.block == 32:
        return compact, scales
    pairs = torch.stack([scales, torch.zeros_like(scales) if offsets is None else offsets], -1)
    return affine, for_each(block, pairs.float())
