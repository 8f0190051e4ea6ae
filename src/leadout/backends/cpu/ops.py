"""The CPU back end's callables.

They go through NumPy views and never through a PyTorch operator, which would wake PyTorch's own
thread pool and leave it spinning beside ours.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.cpu import _native
from leadout.backends.interface import PassInterruptedError


class Buffer:
    """Rows that are reused from call to call. It grows to the largest call."""

    def __init__(self) -> None:
        self._array = np.empty((0, 0), np.float32)

    def take(self, rows: int, width: int) -> NDArray[np.float32]:
        if rows > len(self._array):
            # PyTorch aligns to a cache line; NumPy does not.
            self._array = torch.empty(1 << (rows - 1).bit_length(), width).numpy()
        return self._array[:rows]


class Embedding:
    def __init__(self, runtime: _native.Runtime, table: _native.Matrix, width: int) -> None:
        self._runtime = runtime
        self._table = table
        self._width = width
        self._out = Buffer()

    def __call__(self, tokens: Tensor, scale: float) -> Tensor:
        out = self._out.take(tokens.shape[0], self._width)
        _native.embed(self._runtime, self._table, tokens.numpy(), scale, out)
        return torch.from_numpy(out)


class RowNorm:
    def __init__(self, runtime: _native.Runtime, norm: _native.Norm) -> None:
        self._runtime = runtime
        self._norm = norm
        self._out = Buffer()

    def __call__(self, hidden: Tensor, rows: Tensor | None = None) -> Tensor:
        chosen = None if rows is None else rows.numpy()
        out = self._out.take(hidden.shape[0] if chosen is None else len(chosen), hidden.shape[1])
        _native.normalize(self._runtime, self._norm, hidden.numpy(), chosen, out)
        return torch.from_numpy(out)


class Linear:
    def __init__(self, runtime: _native.Runtime, matrix: _native.Matrix, outputs: int) -> None:
        self._runtime = runtime
        self._matrix = matrix
        self._outputs = outputs
        self._out = Buffer()

    def __call__(self, rows: Tensor, scale: float = 1.0) -> Tensor:
        out = self._out.take(rows.shape[0], self._matrix.padded_outputs)
        _native.multiply(self._runtime, self._matrix, rows.numpy(), scale, out)
        return torch.from_numpy(out[:, : self._outputs])


class Convolution:
    def __init__(self, runtime: _native.Runtime, base: Tensor, side: int) -> None:
        self._runtime = runtime
        self._base, self._side = base[side].numpy().copy(), side
        self._out = Buffer()

    def __call__(
        self,
        rows: Tensor,
        kernels: Tensor,
        spans: Tensor,
        less: Tensor | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        out, size = self._out.take(*rows.shape), kernels.shape[1] // 2
        own = kernels.numpy()[:, self._side * size : (self._side + 1) * size]
        minus, plus = (None if each is None else each.numpy() for each in (less, onto))
        _native.convolve(
            self._runtime, self._base, own, spans.numpy(), rows.numpy(), minus, plus, out
        )
        return torch.from_numpy(out)


class Blocks:
    def __init__(self, runtime: _native.Runtime, blocks: Sequence[_native.Block]) -> None:
        self._runtime, self.blocks = runtime, list(blocks)

    def __call__(self, hidden: Tensor, spans: Tensor) -> Tensor:
        if not _native.run_blocks(self._runtime, self.blocks, hidden.numpy(), spans.numpy()):
            raise PassInterruptedError
        return hidden


class Mixer(Blocks):
    def __init__(
        self, runtime: _native.Runtime, native: _native.Attention | _native.DeltaNet
    ) -> None:
        super().__init__(runtime, [native])
        self.pages = [torch.from_numpy(native.storage)]


class Attention(Mixer):
    def __init__(self, runtime: _native.Runtime, native: _native.Attention) -> None:
        super().__init__(runtime, native)
        self._native = native

    def write_context(self, rows: Tensor, spans: Tensor, *, normalize: bool) -> None:
        self._native.write_context(rows.numpy(), spans.numpy(), normalize)
