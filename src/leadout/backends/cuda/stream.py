"""The residual stream: norms, and what blocks add to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leadout.backends.cuda.device import Device, power_of_two
from leadout.backends.cuda.kernels.rows import update_rows
from leadout.backends.interface import Block, Norm


class Update(NamedTuple):
    """What a block adds to each row, still in parts."""

    sums: Tensor | None = None  # [segments, rows, padded width]
    routed: Tensor | None = None  # [choices, padded width]
    route_weights: Tensor | None = None
    scale: float = 1.0


def own_norm(device: Device, norm: Norm) -> Norm:
    return Norm(device.floats(norm.weight), norm.epsilon)


def write_rows(
    device: Device,
    source: Tensor | None,
    out: Tensor | None,
    norm: Norm | None = None,
    *,
    update: Update | None = None,
    picked: Tensor | None = None,
    scale: float = 1.0,
    counts: Tensor | None = None,
) -> None:
    """Adds the update to `source` in place, and writes the rows through the norm to `out`."""
    sums, routed, route_weights, update_scale = update or Update()
    shaped = source if out is None else out
    assert shaped is not None and (source is None or source.stride(1) == 1)
    rows, width = shaped.shape
    block = power_of_two(width)
    device.launch(
        update_rows,
        (rows,),
        *(source, 0 if source is None else source.stride(0), picked, float(scale)),
        *((None, 0, 0) if sums is None else (sums, len(sums), sums.stride(0))),
        *(routed, route_weights, float(update_scale)),
        *((norm.weight, float(norm.epsilon)) if norm else (None, 0.0)),
        *(out, 0 if out is None else out.stride(0), counts, width, block),
        *(0 if routed is None else len(routed) // rows, 0 if counts is None else len(counts)),
        warps=min(max(block // 256, 1), 16),
        greedy=block > 2048,
    )


class Residual(ABC):
    """A block that adds a function of the normed rows to them."""

    # The routing counts that have to be zero when it starts.
    counts: Tensor | None = None

    def __init__(self, device: Device, norm: Norm) -> None:
        self.device = device
        self.norm = own_norm(device, norm)

    @abstractmethod
    def update(self, normed: Tensor, spans: Tensor) -> Update: ...

    def __call__(self, hidden: Tensor, spans: Tensor) -> Tensor:
        return run_blocks(self.device, [self], hidden, spans)


def run_blocks(device: Device, blocks: Sequence[Block], hidden: Tensor, spans: Tensor) -> Tensor:
    """One block's addition and the next one's norm are a single launch."""
    update = None
    for block in blocks:
        if isinstance(block, Residual):
            normed = device.empty(*hidden.shape, dtype=torch.bfloat16)
            write_rows(device, hidden, normed, block.norm, update=update, counts=block.counts)
            update = None  # its memory is free for this block
            update = block.update(normed, spans)
        else:
            if update:
                write_rows(device, hidden, None, update=update)
            hidden, update = block(hidden, spans), None
    if update:
        write_rows(device, hidden, None, update=update)
    return hidden
