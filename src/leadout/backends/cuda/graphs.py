"""Replaying a chain of blocks as CUDA graphs.

Kernels start one after another. On an H100, programmatic dependent launch made a round of 8 rows
only 2% faster, and fetching weights into the L2 cache early added nothing, so neither is used.
"""

import gc
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from leadout.backends.cuda.device import Device, power_of_two
from leadout.backends.interface import Block

Work = Callable[[], None]

# As every field of a span, it starts after every row, so no program ever takes it for its own.
_NO_SPAN = 2**20


class GraphRecorder:
    """Turns a chain's work into graphs. They keep nothing between runs, so they share a pool."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device.place)  # type: ignore[no-untyped-call]

    def __call__(self, work: Work) -> Work:
        self._device.select()
        work()  # Compiling, loading a kernel and connecting ranks cannot be captured.
        graph = torch.cuda.CUDAGraph()
        # Other threads may use CUDA meanwhile: NCCL's watchdog does.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


class Graphs:
    """Rows are padded to a power of two. Padding belongs to no span and is routed to no expert.

    Every graph is made in the first call, so no later round waits, and ranks stay in step.
    """

    def __init__(self, device: Device, blocks: Block, record: Callable[[Work], Work]) -> None:
        self._device = device
        self._blocks = blocks
        self._record = record
        self._most = device.card.few_rows
        self._spans = device.empty(self._most, 4, dtype=torch.int32)
        self._live_rows = device.empty(1, dtype=torch.int32)
        self._hidden = device.empty(0, 0)
        # By rows and sequences. Attention has programs for every possible sequence, so a single
        # one has graphs of its own.
        self._replays: dict[tuple[int, int], Work] = {}

    def __call__(self, hidden: Tensor, spans: Tensor) -> Tensor:
        if not self._replays:
            self._record_all(hidden.shape[1])
        if (rows := len(hidden)) > self._most:
            return cast(Tensor, self._blocks(hidden, spans))
        size = power_of_two(rows)
        sequences = 1 if len(spans) == 1 else size
        self._hidden[:rows] = hidden
        self._spans[: len(spans)] = spans
        if len(spans) < sequences:
            self._spans[len(spans) : sequences].fill_(_NO_SPAN)
        self._live_rows.fill_(rows)
        self._replays[size, sequences]()
        return self._hidden[:rows]

    def _record_all(self, width: int) -> None:
        with torch.inference_mode(False):  # later calls may come in either mode
            self._hidden = self._device.empty(self._most, width).zero_()
        gc.collect()  # A graph that was destroyed during a capture would spoil it.
        # With all rows as padding, nothing is written to the cache.
        self._spans.fill_(_NO_SPAN)
        self._live_rows.zero_()
        # The largest goes first, and the others fit in the memory that it took.
        sizes = [self._most >> shift for shift in range(self._most.bit_length())]
        shapes = dict.fromkeys((size, sequences) for size in sizes for sequences in (size, 1))
        everything, self._device.live_rows = self._device.live_rows, self._live_rows
        try:
            with torch.inference_mode():
                self._replays = {shape: self._record(self._work(*shape)) for shape in shapes}
        finally:
            self._device.live_rows = everything

    def _work(self, rows: int, sequences: int) -> Work:
        def work() -> None:
            hidden = self._hidden[:rows]
            result = self._blocks(hidden, self._spans[:sequences])
            if result is not hidden:
                hidden.copy_(result)

        return work
