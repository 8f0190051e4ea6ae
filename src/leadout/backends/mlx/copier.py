"""Copying pages to and from the disk's buffers."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.mlx.cache import PageGroup
from leadout.backends.mlx.delta_net import DeltaNet
from leadout.backends.page_copy import Fence
from leadout.backends.paging import CacheGroup


class StateLayers:
    def __init__(self, layers: Sequence[DeltaNet]) -> None:
        self._layers = layers
        self.page_bytes = sum(layer.page_bytes for layer in layers)

    def copy_out(self, pages: Sequence[int], records: NDArray[np.uint8]) -> None:
        for layer, page, part in self._parts(pages, records):
            part[:] = layer.read_page(page)

    def copy_in(self, pages: Sequence[int], records: NDArray[np.uint8]) -> None:
        for layer, page, part in self._parts(pages, records):
            layer.write_page(page, part)

    def _parts(
        self, pages: Sequence[int], records: NDArray[np.uint8]
    ) -> Iterator[tuple[DeltaNet, int, NDArray[np.uint8]]]:
        ends = np.cumsum([layer.page_bytes for layer in self._layers])
        for page, record in zip(pages, records, strict=True):
            for layer, part in zip(self._layers, np.split(record, ends), strict=False):
                yield layer, page, part


class GroupCopier:
    """A `PageCopier`. Pages move between rounds, so only the engine's thread may copy them."""

    is_thread_safe = False

    def __init__(self, layers: Mapping[CacheGroup, PageGroup | StateLayers]) -> None:
        self._layers = layers
        self.page_bytes: Mapping[CacheGroup, int] = {
            group: own.page_bytes for group, own in layers.items()
        }

    def allocate(self, count: int, size: int) -> list[Tensor]:
        return [torch.empty(size, dtype=torch.uint8) for _ in range(count)]

    def copy_out(self, group: CacheGroup, pages: Sequence[int], records: Tensor) -> Fence:
        self._layers[group].copy_out(pages, records.numpy())
        return Fence()

    def copy_in(self, group: CacheGroup, pages: Sequence[int], records: Tensor) -> Fence:
        self._layers[group].copy_in(pages, records.numpy())
        return Fence()
