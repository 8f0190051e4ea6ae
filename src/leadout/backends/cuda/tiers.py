"""Where routed experts live: on the card, or in the host's pinned memory.

An expert is one run of bytes, and kernels find it through a table of addresses. It is in one tier
only, so the host needs room for no more than the card lacks.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.cuda.device import Device, power_of_two
from leadout.backends.cuda.kernels.moving import BLOCK_WORDS, ON_HOST, swap_experts
from leadout.backends.cuda.memory import SLAB_BYTES
from leadout.backends.cuda.staging import Staging
from leadout.backends.offload import ExpertUsage, Offload
from leadout.backends.transfers import pinned_bytes, upload_into


class LayerExperts(NamedTuple):
    addresses: Tensor
    routed_rows: Tensor
    # The card's memory that they started in: [some experts, bytes].
    on_card: Tensor

    @property
    def nbytes(self) -> int:
        """Of each."""
        return self.on_card.shape[1]


class Home(Protocol):
    @property
    def staging(self) -> Staging | None:
        """For experts that may be on the host."""

    def house(self, count: int, records: Iterator[Tensor]) -> LayerExperts:
        """Copies a layer's experts, which are equally many bytes on the card."""


class Resident:
    staging = None

    def __init__(self, device: Device) -> None:
        self._device = device

    def house(self, count: int, records: Iterator[Tensor]) -> LayerExperts:
        device, first = self._device, next(records)
        on_card = device.empty(count, len(first), dtype=torch.uint8)
        on_card[0] = first
        for place, record in zip(on_card[1:], records, strict=True):
            place.copy_(record)
        addresses = on_card.data_ptr() + len(first) * torch.arange(count, device=device.place)
        return LayerExperts(addresses, device.empty(count, dtype=torch.int32).zero_(), on_card)


class HostTiers:
    copies = True

    def __init__(self, device: Device, offload: Offload) -> None:
        self.sizes = np.zeros(offload.experts, np.int64)
        self.staging = Staging(device)
        self._device = device
        self._share = offload.fast_bytes / offload.total_bytes
        # The table as it will be when the queue has run.
        self._addresses = np.zeros(offload.experts, np.int64)
        self._table = device.empty(offload.experts, dtype=torch.int64)
        self._routed_rows = device.count_routed_rows(offload.experts)
        self._counted = np.zeros(offload.experts, np.int32)
        self._bound = 0
        self._owed_bytes = 0.0  # to the card, from rounding down in the layers so far
        # An expert may move to the memory of any layer.
        self._memory: list[Tensor] = []
        self._slab_left = torch.empty(0, dtype=torch.uint8)
        self._slab_bytes = 0

    @property
    def fast(self) -> NDArray[np.bool_]:
        return ~(self._addresses & int(ON_HOST.value)).astype(np.bool_)

    def house(self, count: int, records: Iterator[Tensor]) -> LayerExperts:
        record, own = next(records), slice(self._bound, self._bound + count)
        self._bound += count
        self.sizes[own] = size = len(record)
        self.staging.make_room(count, size)
        self._owed_bytes += self._share * count * size
        on_card = self._device.empty(
            min(int(self._owed_bytes // size), count), size, dtype=torch.uint8
        )
        self._owed_bytes -= on_card.numel()
        self._memory.append(on_card)
        for index in range(count):
            record = next(records) if index else record
            place = on_card[index] if index < len(on_card) else self._pinned(size)
            place.copy_(record, non_blocking=True)
            self._addresses[own][index] = place.data_ptr() | ON_HOST.value * (index >= len(on_card))
        upload_into(self._table[own], self._addresses[own])
        self._device.wait()
        return LayerExperts(self._table[own], self._routed_rows[own], on_card)

    def take_usage(self) -> ExpertUsage:
        counted = self._device.routed_rows
        routed_rows, self._counted = counted - self._counted, counted  # both may have wrapped
        missed = (routed_rows > 0) & ~self.fast
        return ExpertUsage(routed_rows, int(missed.sum()), int(self.sizes[missed].sum()))

    def swap(self, arriving: NDArray[np.intp], leaving: NDArray[np.intp]) -> None:
        device, addresses = self._device, self._addresses
        moves = np.stack([arriving, leaving, addresses[arriving], addresses[leaving]], 1)
        addresses[arriving], addresses[leaving] = moves[:, 3], moves[:, 2]
        for size in np.unique(self.sizes[arriving]).tolist():
            own = moves[self.sizes[arriving] == size]
            uploaded = upload_into(device.empty(*own.shape, dtype=torch.int64), own)
            grid = len(own), -(-size // (4 * BLOCK_WORDS.value))
            device.launch(swap_experts, grid, uploaded, self._table, device.live_rows, size // 4)

    def _pinned(self, size: int) -> Tensor:
        """PyTorch rounds each pinned allocation up to a power of two, so experts share slabs."""
        if len(self._slab_left) < size:
            self._slab_bytes = max(min(2 * self._slab_bytes, SLAB_BYTES), power_of_two(8 * size))
            self._slab_left = pinned_bytes(self._slab_bytes)
            self._memory.append(self._slab_left)
        place, self._slab_left = self._slab_left[:size], self._slab_left[size:]
        return place
