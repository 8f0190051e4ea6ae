"""Copying whole pages between the attention layers' caches and the host's memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from leadout.backends.paging import CacheGroup
from leadout.backends.transfers import pinned_bytes, upload_into


class Fence:
    """A place in a GPU's queue. Without a GPU, all work before it is done."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._event = None
        if device:
            self._event = torch.cuda.Event()  # type: ignore[no-untyped-call]
            self._event.record(torch.cuda.current_stream(device))

    def has_passed(self) -> bool:
        return self._event is None or bool(self._event.query())  # type: ignore[no-untyped-call]

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


class PageCopier(Protocol):
    """A record holds one page of each layer of a group, side by side, and may be longer.

    Copies take their place in the queue of passes, and make the host wait for nothing. The records
    must be left alone until the copy's fence has passed.
    """

    page_bytes: Mapping[CacheGroup, int]

    @property
    def is_thread_safe(self) -> bool:
        """Whether other threads may copy into pages that no pass is using."""

    def allocate(self, count: int, size: int) -> list[Tensor]:
        """The host's buffers for records. It comes before any copy, none of which is larger."""

    def copy_out(self, group: CacheGroup, pages: Sequence[int], records: Tensor) -> Fence: ...

    def copy_in(self, group: CacheGroup, pages: Sequence[int], records: Tensor) -> Fence: ...


class TensorCopier(PageCopier):
    def __init__(
        self, storage: Mapping[CacheGroup, Sequence[Tensor]], device: torch.device
    ) -> None:
        """`storage` has each layer's cache, as views of uint8 [pages, bytes]."""
        self.page_bytes = {
            group: sum(part.shape[1] for part in parts) for group, parts in storage.items()
        }
        self._storage = storage
        self._gpu = device if device.type == "cuda" else None

    @property
    def is_thread_safe(self) -> bool:
        return self._gpu is None

    def allocate(self, count: int, size: int) -> list[Tensor]:
        if self._gpu:
            self._staging = torch.zeros(size, dtype=torch.uint8, device=self._gpu)
            return [pinned_bytes(size) for _ in range(count)]
        return [torch.empty(size, dtype=torch.uint8) for _ in range(count)]

    def copy_out(self, group: CacheGroup, pages: Sequence[int], records: Tensor) -> Fence:
        if self._gpu:
            numbers, gathered = self._numbers(pages), self._staged(records)
            for part, columns in self._parts(group):
                gathered[:, columns].copy_(part.index_select(0, numbers))
            records.copy_(gathered, non_blocking=True)
        else:
            # PyTorch's operators would wake its threads beside the CPU back end's.
            rows, chosen = records.numpy(), np.array(pages)
            for part, columns in self._parts(group):
                rows[:, columns] = part.numpy()[chosen]
        return Fence(self._gpu)

    def copy_in(self, group: CacheGroup, pages: Sequence[int], records: Tensor) -> Fence:
        if self._gpu:
            numbers, uploaded = self._numbers(pages), self._staged(records)
            uploaded.copy_(records, non_blocking=True)
            for part, columns in self._parts(group):
                part.index_copy_(0, numbers, uploaded[:, columns])
        else:
            rows, chosen = records.numpy(), np.array(pages)
            for part, columns in self._parts(group):
                part.numpy()[chosen] = rows[:, columns]
        return Fence(self._gpu)

    def _staged(self, records: Tensor) -> Tensor:
        """All copies share it, one after the other in the device's queue."""
        return self._staging[: records.numel()].view(records.shape)

    def _numbers(self, pages: Sequence[int]) -> Tensor:
        target = torch.empty(len(pages), dtype=torch.int32, device=self._gpu)
        return upload_into(target, np.array(pages, np.int32)).long()

    def _parts(self, group: CacheGroup) -> Iterator[tuple[Tensor, slice]]:
        start = 0
        for part in self._storage[group]:
            yield part, slice(start, start + part.shape[1])
            start += part.shape[1]
