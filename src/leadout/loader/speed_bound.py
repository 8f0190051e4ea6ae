"""The weights that a token reads under each choice of precision, and the speed that this allows."""

import time
from dataclasses import replace
from typing import Any

import torch

from leadout.config.choices import choices
from leadout.config.engine import DensePrecision, EngineOptions, ExpertPrecision
from leadout.loader.plan import Plan
from leadout.loader.weights import weigh
from leadout.models.precision import Conversion

# Far more than most processors' caches.
_PROBE_BYTES = 2**29
_PROBES = 5
_PRECISIONS = {"dense_precision": DensePrecision, "quantization": ExpertPrecision}


def speed_bounds(plan: Plan, bandwidth: float | None) -> list[dict[str, Any]]:
    """As planned, and then with each flag that would change the bytes."""
    flags: dict[int, str | None] = {_bytes_per_token(plan, plan.options): None}
    for name, kind in _PRECISIONS.items():
        for value in filter("auto".__ne__, choices(kind)):
            change: dict[str, Any] = {name: value}
            size = _bytes_per_token(plan, replace(plan.options, **change))
            flags.setdefault(size, f"--{name.replace('_', '-')} {value}")
    return [
        {
            "flag": flag,
            "bytes_per_token": size,
            "most_tokens_per_second": bandwidth and bandwidth / size,
        }
        for size, flag in flags.items()
    ]


def measure_bandwidth(plan: Plan) -> float | None:
    """In bytes a second. `None` for a Mac's GPU, and where memory is short."""
    name = plan.machine.device.name
    if name == "mlx" or plan.machine.memory.available_bytes < 4 * _PROBE_BYTES:
        return None
    values = torch.ones(_PROBE_BYTES // 4, device="cuda" if name == "cuda" else "cpu")
    seconds = []
    for _ in range(_PROBES):
        started = time.perf_counter()
        values.sum().item()
        seconds.append(time.perf_counter() - started)
    return _PROBE_BYTES / min(seconds)


def _bytes_per_token(plan: Plan, options: EngineOptions) -> int:
    layout = plan.files.layout
    conversion = Conversion.choose(layout, options.quantization, options.dense_precision)
    sizes, ranks = plan.machine.device.sizes, options.tensor_parallel_size
    routed = [layer.experts for layer in layout.layers if layer.experts]
    chosen = sum(each.routing.top_k for each in routed)
    shares = {"embedding": 0, "experts": chosen / (sum(len(each.mlps) for each in routed) or 1)}
    weights = weigh(plan.files.matrix_groups, conversion, sizes, ranks)
    return round(sum(group.loaded_bytes * shares.get(group.kind, 1) for group in weights))
