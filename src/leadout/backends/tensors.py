"""What the back ends share whose activations and caches are PyTorch's tensors."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.interface import Backend, Block, Norm, Taps
from leadout.backends.page_copy import PageCopier, TensorCopier
from leadout.backends.paging import CacheGroup


class _Paged(Protocol):
    # All of a block's cache, as views of uint8 [pages, bytes].
    pages: Sequence[Tensor]


class TensorBackend(Backend):
    tap_dtype = torch.float32

    @abstractmethod
    def tap(self, norm: Norm | None, out: Tensor) -> Block:
        """A block that only copies its rows, through the norm, to the top of `out`."""

    def page_copier(self, mixers: Mapping[CacheGroup, Sequence[Block]]) -> PageCopier:
        storage = {
            group: [part for block in blocks for part in cast(_Paged, block).pages]
            for group, blocks in mixers.items()
        }
        return TensorCopier(storage, self.device)

    def taps(self, norms: Sequence[Norm | None], max_rows: int, width: int) -> Taps:
        rows = torch.empty(max_rows, len(norms) * width, dtype=self.tap_dtype, device=self.device)
        parts = zip(norms, rows.chunk(len(norms), 1), strict=True)
        return Taps([self.tap(*each) for each in parts], lambda count: rows[:count])

    def fetch(self, rows: Tensor) -> Callable[[], NDArray[np.float32]]:
        copy = rows.cpu().numpy().copy()
        return lambda: copy
