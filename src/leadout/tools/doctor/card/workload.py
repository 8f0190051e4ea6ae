"""The layers that are checked and timed on a card."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from leadout.backends.device_memory import DeviceMemory
from leadout.backends.interface import Backend
from leadout.tools.doctor.card.random_laguna import LAYER_PERIOD, LagunaShape, RandomLaguna
from leadout.tools.doctor.card.timing import Ceilings, Stopwatch, Timer

log = logging.getLogger(__name__)

_ROUND_ROWS, _DEEP_ROUND_ROWS = (1, 4, 8, 16), (1, 8)
# The layers take 5.4 GiB with all their experts. A smaller card gets a quarter of them.
ROOM_FOR_ALL_EXPERTS = 9 * 2**30
_LAYERS = LagunaShape(layers=LAYER_PERIOD, dense_layers=0, vocabulary=4096, draft_layers=0)


@dataclass(frozen=True, kw_only=True)
class Workload:
    shape: LagunaShape = _LAYERS
    prefill_rows: int = 4096
    long_context: int = 131_072
    matrix_side: int = 8192
    samples: int = 7
    # So few layers would wait for the host to prepare each round, unless several are queued.
    burst: int = 16

    def within(self, memory: DeviceMemory) -> "Workload":
        if memory.available_bytes >= ROOM_FOR_ALL_EXPERTS:
            return self
        experts = max(self.shape.experts // 4, self.shape.top_k)
        return replace(self, shape=replace(self.shape, experts=experts))

    def run(self, backend: Backend, ceilings: Ceilings, report: dict[str, Any]) -> None:
        """Adds to the report as it goes, since the self-check may raise as layers are bound."""
        shape, timings = self.shape, report["timings"]
        report |= ceilings._asdict() | {"layers": shape.layers, "experts": shape.experts}
        log.info("Checking and timing %d random layers of Laguna-S", shape.layers)
        timer = self._timer(backend, ceilings, shape)
        with torch.inference_mode():
            timings.append(timer.prefill(self.prefill_rows)._asdict())
            timer = replace(timer, watch=replace(timer.watch, burst=self.burst))
            for position, counts in [
                (self.prefill_rows, _ROUND_ROWS),
                (self.long_context, _DEEP_ROUND_ROWS),
            ]:
                timings += (timer.round(rows, position, logits=False)._asdict() for rows in counts)

    def run_w4a4(self, backend: Backend, ceilings: Ceilings, report: dict[str, Any]) -> None:
        shape = replace(self.shape, expert_coding=self.shape.expert_coding._replace(w4a4=True))
        timer = self._timer(backend, ceilings, shape)
        with torch.inference_mode():
            timing = timer.prefill(self.prefill_rows)
        report["timings"].append(timing._replace(step=f"{timing.step}, W4A4")._asdict())

    def _timer(self, backend: Backend, ceilings: Ceilings, shape: LagunaShape) -> Timer:
        rows = max(self.prefill_rows, *_ROUND_ROWS)
        model = RandomLaguna(backend, shape, self.long_context + rows, rows)
        return Timer(model, ceilings, Stopwatch(backend, self.samples))
