"""Routed experts in memory and on disk. `csrc/expert_store.h` reads them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from leadout.backends.cpu import _native
from leadout.backends.cpu.expert_copy import Copy, Restorer
from leadout.backends.cpu.expert_file import Record
from leadout.backends.offload import ExpertUsage, Offload

# This share of the slots is not the placement's. Misses pass through it, and stay a little.
PASSING_SHARE = 1 / 8


class DiskTiers:
    # A kept expert is read when it is next wanted, which it would have been anyway.
    copies = False

    def __init__(
        self, runtime: _native.Runtime, offload: Offload, copy: Copy, restore: Restorer
    ) -> None:
        self.path, descriptor, records = copy
        self.sizes = np.array([record.nbytes for record in records])
        class_bytes, class_of, counts = np.unique(
            self.sizes, return_inverse=True, return_counts=True
        )
        share = offload.fast_bytes / self.sizes.sum()
        slots = np.clip((counts * share).astype(int), 1, counts)
        self.store = _native.ExpertStore(
            runtime,
            descriptor,
            [record.checksum for record in records],
            restore,
            class_of.tolist(),
            class_bytes.tolist(),
            slots.tolist(),
        )
        self.fast = self.store.kept.view(np.bool_)
        for size_class, count in enumerate(slots):
            self.fast[
                np.flatnonzero(class_of == size_class)[: int(count * (1 - PASSING_SHARE))]
            ] = True
        self._records = records
        self._bound = self._misses = self._missed_bytes = 0

    def next_layer(self, count: int) -> tuple[int, Sequence[Record]]:
        """With the number of its first expert."""
        first, self._bound = self._bound, self._bound + count
        return first, self._records[first : self._bound]

    def take_usage(self) -> ExpertUsage:
        store = self.store
        misses, missed_bytes = store.misses - self._misses, store.missed_bytes - self._missed_bytes
        self._misses, self._missed_bytes = store.misses, store.missed_bytes
        usage = ExpertUsage(store.routed_rows.copy(), misses, missed_bytes)
        store.routed_rows.fill(0)
        return usage

    def swap(self, arriving: NDArray[np.intp], leaving: NDArray[np.intp]) -> None:
        self.fast[arriving], self.fast[leaving] = True, False
