"""Running a small block on the GPU and on the reference, and judging every row of every round."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from leadout.backends.checking.judging import (
    SHORT_ROWS,
    TOLERANCE,
    Build,
    MismatchError,
    Run,
    require_close,
    rounds_equal_prefill,
    spans_of,
    whole_spans,
)
from leadout.backends.checking.samples import Samples
from leadout.backends.coding import Coding
from leadout.backends.cuda.backend import CudaBackend
from leadout.backends.cuda.device import Device
from leadout.backends.cuda.residual import PartialSums, Residual
from leadout.backends.cuda.sizes import STEP
from leadout.backends.interface import Backend, Experts, Norm, Offload, Routing
from leadout.backends.reference import ops

_W4A4_TOLERANCE = 0.4


@dataclass(frozen=True)
class Trials:
    device: Device
    backend: CudaBackend
    reference: Backend

    @property
    def rows(self) -> int:
        """Enough for the largest tiles, and for the second lane of attention without a window."""
        return 9 * self.device.card.few_rows // 4 + SHORT_ROWS

    def compare(self, build: Build, hidden: Tensor, tolerance: float, *, w4a4: bool) -> bool:
        """Raises `MismatchError`, or returns whether the rounds had the prefill's very bits."""
        whole = whole_spans(hidden)

        def expect(samples: Samples) -> Tensor:
            block = build(self.reference, samples)
            after: Tensor = block(hidden.clone(), spans_of(self.reference, *whole))
            return after - hidden

        run, expected = self._in_a_stream(build, hidden), expect(Samples())
        prefill = run(hidden, whole, "a prefill")
        require_close(prefill, expected, _W4A4_TOLERANCE if w4a4 else tolerance, "a prefill")
        if w4a4:
            # Rounds keep 16 bits, so they are held to that, and first write the cache anew.
            expected, most = expect(Samples(input_scales=False)), self.device.card.few_rows
            for first_row, count, _, slot in whole:
                for start in range(0, count, most):
                    piece = hidden[first_row : first_row + count][start : start + most]
                    run(piece, [[0, len(piece), start, slot]], "a short prefill")
        return rounds_equal_prefill(run, hidden, prefill, expected, tolerance) or w4a4

    def compare_tiers(self, offload: Offload) -> None:
        """Experts must give the same bits from the host, before and after they move."""
        samples, coding = Samples(), Coding("8bit", 32, torch.float16)
        routing = Routing(top_k=2, score="softmax", normalize=True)
        mlps = [samples.mlp((coding,) * 3, STEP, STEP) for _ in range(4)]
        norm, router = samples.norm(STEP), samples.matrix(Coding("bf16"), len(mlps), STEP)
        tiered = CudaBackend(self.device)
        tiers = tiered.offload(replace(offload, experts=len(mlps), total_bytes=2, fast_bytes=1), ())
        experts = Experts(routing, router, None, mlps)
        blocks = [each.feed_forward(norm, experts, None, 1.0) for each in (self.backend, tiered)]
        hidden = samples.normal(self.device.card.few_rows + 1, STEP).to(self.device.place)
        for when in ("at first", "after a move"):
            for rows in (hidden[:8], hidden):
                resident, moved = (block(rows.clone(), hidden) for block in blocks)
                if not torch.equal(resident, moved):
                    raise MismatchError(f"gives other results {when}")
            tiers.swap(np.flatnonzero(~tiers.fast), np.flatnonzero(tiers.fast))
        self.device.wait()

    def _in_a_stream(self, build: Build, hidden: Tensor) -> Run:
        """The block as in a model, before a tap and another block. Gives what it adds to rows."""
        samples, backend = Samples(seed=1), self.backend
        tap_norm, next_norm = samples.norm(hidden.shape[1]), samples.norm(hidden.shape[1])
        tapped, witness = self.device.empty(*hidden.shape), _Witness(self.device, next_norm, hidden)
        chain = backend.chain([build(backend, Samples()), backend.tap(tap_norm, tapped), witness])

        def run(rows: Tensor, spans: Sequence[Sequence[int]], when: str) -> Tensor:
            after: Tensor = chain(
                rows.to(backend.device, copy=True), spans_of(backend, *spans)
            ).cpu()
            if after.isfinite().all():  # or else the caller has a clearer message
                for found, norm in [(tapped, tap_norm), (witness.seen, next_norm)]:
                    normed = ops.normalize(after, norm)
                    require_close(found[: len(rows)], normed, TOLERANCE, when)
            return after - rows

        return run


class _Witness(Residual):
    """A block that adds nothing, and keeps the rows that it is given."""

    def __init__(self, device: Device, norm: Norm, largest: Tensor) -> None:
        super().__init__(device, norm)
        self.seen = device.empty(*largest.shape)

    def update(self, normed: Tensor, spans: Tensor) -> PartialSums:
        self.seen[: len(normed)].copy_(normed)
        return PartialSums()
