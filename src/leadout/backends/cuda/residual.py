"""The residual stream: norms, and what blocks add to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leadout.backends.cuda.device import Device, power_of_two
from leadout.backends.cuda.kernels import rows as kernels
from leadout.backends.interface import Block, Norm


class PartialSums(NamedTuple):
    """What a block adds to each row, still in parts."""

    sums: Tensor | None = None  # [segments, rows, padded width]
    routed: Tensor | None = None  # [choices, padded width]
    route_weights: Tensor | None = None
    scale: float = 1.0
    sum_weights: Tensor | None = None  # [rows]


def own_norm(device: Device, norm: Norm | None) -> Norm:
    """As the kernels take it. A negative epsilon stands for none, whose weight is never read."""
    return (
        Norm(device.floats(norm.weight), float(norm.epsilon))
        if norm
        else Norm(device.empty(1), -1.0)
    )


def launch_on_rows(
    device: Device, kernel: Any, grid: tuple[int, ...], width: int, *args: object
) -> None:
    """A program holds one whole row. `args` come before the kernel's WIDTH and BLOCK."""
    block = power_of_two(width)
    warps = min(max(block // 256, 1), 16)
    device.launch(kernel, grid, *args, width, block, warps=warps, greedy=block > 2048)


def copy_rows(device: Device, source: Tensor, picked: Tensor | None, norm: Norm) -> Tensor:
    """All rows, or those picked, in FP32."""
    assert source.stride(1) == 1
    out = device.empty(len(source if picked is None else picked), source.shape[1])
    launch_on_rows(
        device,
        kernels.copy_rows,
        (len(out),),
        source.shape[1],
        *(source, source.stride(0), picked, norm.weight, norm.epsilon, out),
    )
    return out


class TapBlock:
    """A block that copies the rows, through a norm, to the top of `out`."""

    def __init__(self, device: Device, norm: Norm | None, out: Tensor) -> None:
        self._device = device
        self.norm = own_norm(device, norm)
        self.out = out

    def __call__(self, hidden: Tensor, spans: Tensor) -> Tensor:
        return run_blocks(self._device, [self], hidden, spans)


class Residual(ABC):
    """A block that adds a function of the normed rows to them."""

    # The routing counts that have to be zero when it starts.
    counts: Tensor | None = None

    def __init__(self, device: Device, norm: Norm | None) -> None:
        self.device = device
        self.norm = own_norm(device, norm)

    @abstractmethod
    def update(self, normed: Tensor, spans: Tensor) -> PartialSums: ...

    def __call__(self, hidden: Tensor, spans: Tensor) -> Tensor:
        return run_blocks(self.device, [self], hidden, spans)


def run_blocks(device: Device, blocks: Sequence[Block], hidden: Tensor, spans: Tensor) -> Tensor:
    """One block's addition, a tap and the next block's norm are a single launch."""
    update: PartialSums | None = None
    tap: TapBlock | None = None
    for block in blocks:
        if isinstance(block, Residual):
            normed = advance(device, hidden, update, tap, block)
            update = tap = None  # the update's memory is free for this block
            update = block.update(normed, spans)
            del normed  # and the next normed rows take the place of these
        elif isinstance(block, TapBlock):
            if tap:
                advance(device, hidden, update, tap, None)
                update = None
            tap = block
        else:
            if update or tap:
                advance(device, hidden, update, tap, None)
            hidden, update, tap = block(hidden, spans), None, None
    if update or tap:
        advance(device, hidden, update, tap, None)
    return hidden


def advance(
    device: Device,
    hidden: Tensor,
    update: PartialSums | None,
    tap: TapBlock | None,
    block: Residual | None,
) -> Tensor:
    """Adds the update in place, fills the tap, and returns the rows through the block's norm."""
    assert hidden.stride(1) == 1
    rows, width = hidden.shape
    sums, routed, route_weights, scale, sum_weights = update or PartialSums()
    normed = device.empty(rows if block else 1, width, dtype=torch.bfloat16)
    counts = block.counts if block else None
    # Pointers that go unused must still have their types.
    launch_on_rows(
        device,
        kernels.update_rows,
        (rows,),
        width,
        *(hidden, hidden.stride(0)),
        *((None, 0, 0) if sums is None else (sums, len(sums), sums.stride(0))),
        *(sum_weights, routed, route_weights, float(scale)),
        *((tap.out, len(tap.out), tap.out.stride(0)) if tap else (normed, 0, 0)),
        *((tap.norm.weight, tap.norm.epsilon) if tap else (hidden, 0.0)),
        *(normed, *((width, block.norm.weight, block.norm.epsilon) if block else (0, hidden, 0.0))),
        *((device.live_rows, 0) if counts is None else (counts, len(counts))),
        0 if routed is None else len(routed) // rows,
    )
    return normed
