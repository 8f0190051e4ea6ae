"""A prefill's offloaded experts, which come to the card while the ones before them are multiplied.

Each tile of rows would otherwise read its expert from the host anew.
"""

from collections.abc import Iterator

import torch

from leadout.backends.cuda.device import Device
from leadout.backends.cuda.kernels.moving import stage_experts
from leadout.backends.cuda.memory import STAGING_BUFFERS, staging_bytes
from leadout.backends.cuda.products import Groups

# Together they keep 512 KiB in flight, which is several times what fills a PCIe 5 link, and they
# leave nearly all multiprocessors to the products.
_PROGRAMS, _WARPS, _BLOCK_WORDS = 8, 16, 16384


class Staging:
    """Buffers that take turns: a stream of its own fills one while the products read the other."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # With the higher priority, a copy need not wait for all the programs of a product.
        self._stream = torch.cuda.Stream(device.place, priority=-1)  # type: ignore[no-untyped-call]
        self._buffers = [device.empty(0, dtype=torch.int32)] * STAGING_BUFFERS

    def make_room(self, experts: int, expert_bytes: int) -> None:
        """For a layer that is being bound."""
        words = staging_bytes(experts * expert_bytes, expert_bytes) // 4
        if words > len(self._buffers[0]):
            self._buffers = [self._device.empty(words, dtype=torch.int32) for _ in self._buffers]

    def batches(self, groups: Groups, expert_bytes: int) -> Iterator[Groups]:
        """Each has some of the experts, all on the card. Queue its products before the next."""
        device, copies, experts = self._device, self._stream, len(groups.addresses)
        products, words = torch.cuda.current_stream(device.place), expert_bytes // 4
        at_once = staging_bytes(experts * expert_bytes, expert_bytes) // expert_bytes
        turns = [(buffer, _unfilled(groups)) for buffer in self._buffers]
        # After these, each buffer is free. The first ones also follow the routing.
        freed = [products.record_event()] * len(turns)
        for batch, first in enumerate(range(0, experts, at_once)):
            buffer, staged = turns[turn := batch % len(turns)]
            copies.wait_event(freed[turn])
            with torch.cuda.stream(copies):
                device.launch(
                    stage_experts,
                    (_PROGRAMS,),
                    *(groups, staged, buffer, words, first, min(first + at_once, experts)),
                    *(len(groups.counts), _BLOCK_WORDS),
                    warps=_WARPS,
                )
            products.wait_stream(copies)
            yield staged
            freed[turn] = products.record_event()


def _unfilled(groups: Groups) -> Groups:
    counts, addresses = map(torch.empty_like, (groups.counts, groups.addresses))
    return groups._replace(counts=counts, addresses=addresses)
