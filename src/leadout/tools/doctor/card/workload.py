"""The layers that are checked and timed on a card."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from leadout.backends.cuda.device import Device
from leadout.backends.cuda.products import has_fp4_cores
from leadout.backends.cuda.self_check import CheckedBackend
from leadout.backends.device_memory import DeviceMemory
from leadout.loader.page_cache import make_room
from leadout.tools.doctor.card.random_laguna import LAYER_PERIOD, LagunaShape, RandomLaguna
from leadout.tools.doctor.card.timing import Stopwatch, Timer, measure_ceilings

log = logging.getLogger(__name__)

_ROUND_ROWS, _DEEP_ROUND_ROWS = (1, 4, 8, 16), (1, 8)
# The layers take 5.4 GiB with all their experts. A smaller card gets a quarter of them.
_ROOM_FOR_ALL_EXPERTS = 9 * 2**30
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

    def run(self, device: Device, memory: DeviceMemory, report: dict[str, Any]) -> None:
        """Adds to the report as it goes, since the self-check may raise as layers are bound."""
        shape = self.shape
        if memory.available_bytes < _ROOM_FOR_ALL_EXPERTS:
            shape = replace(shape, experts=max(shape.experts // 4, shape.top_k))
        elif memory.kind == "unified":
            make_room(_ROOM_FOR_ALL_EXPERTS)
        backend = CheckedBackend(device)
        ceilings = measure_ceilings(backend, self.matrix_side)
        report |= ceilings._asdict() | {"layers": shape.layers, "experts": shape.experts}
        report["not_bit_equal"], timings = backend.not_bit_equal, report["timings"]

        def timer_for(shape: LagunaShape) -> Timer:
            device.release()
            rows = max(self.prefill_rows, *_ROUND_ROWS)
            model = RandomLaguna(backend, shape, self.long_context + rows, rows)
            return Timer(model, ceilings, Stopwatch(backend, self.samples))

        log.info("Checking and timing %d random layers of Laguna-S", shape.layers)
        timer = timer_for(shape)
        with torch.inference_mode():
            timings.append(timer.prefill(self.prefill_rows)._asdict())
            timer = replace(timer, watch=replace(timer.watch, burst=self.burst))
            for position, counts in [
                (self.prefill_rows, _ROUND_ROWS),
                (self.long_context, _DEEP_ROUND_ROWS),
            ]:
                timings += (timer.round(rows, position, logits=False)._asdict() for rows in counts)
        del timer
        if device.card.capability >= (10, 0) and has_fp4_cores(device):
            timer = timer_for(replace(shape, expert_coding=shape.expert_coding._replace(w4a4=True)))
            with torch.inference_mode():
                timing = timer.prefill(self.prefill_rows)
            timings.append(timing._replace(step=f"{timing.step}, W4A4")._asdict())
