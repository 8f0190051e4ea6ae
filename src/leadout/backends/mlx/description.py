"""The mlx back end, as the loader sees it. It imports no MLX."""

import sys

from leadout.backends.description import Description, Needs
from leadout.backends.device_memory import DeviceMemory
from leadout.backends.mlx.formats import FORMS
from leadout.backends.mlx.memory import MlxMemory
from leadout.config.engine import EngineOptions

# MLX takes and wires all of its cache at the start, so by default it holds only so many contexts.
_CONTEXTS = 4


def describe(memory: DeviceMemory) -> Description:
    on_metal = memory.kind == "metal"
    return Description(
        name="mlx",
        memory=memory,
        sizes=MlxMemory(float_bytes=2 if on_metal else 4),
        slow_tier="the mlx back end keeps every expert in memory",
        why_not=_why_not,
        cache_share=_cache_share,
        cpu_stands_in=True,
        drafts_in_one_pass=True,
        other_build="cpu" if on_metal and sys.platform != "darwin" else None,
    )


def _why_not(options: EngineOptions, needs: Needs) -> str | None:
    if needs.records_features:
        return "MLX cannot record a model's features"
    if options.tensor_parallel_size > 1:
        return "MLX has no tensor parallelism here"
    if options.w4a4:
        return "MLX has no 4-bit activations here"
    if unknown := sorted(set(needs.quantized_formats) - FORMS.keys()):
        return f"MLX has no packed form of {', '.join(unknown).upper()} weights"
    if needs.has_uneven_experts:
        return "MLX stacks the experts of a layer, and these have several formats"
    if options.backend == "auto" and options.expert_memory_bytes is not None:
        return "only the CPU reads experts from disk, as --expert-memory-bytes asks"
    return None


def _cache_share(
    options: EngineOptions, memory: DeviceMemory, budget: int, context_bytes: int
) -> int:
    return budget if options.gpu_memory_utilization else min(budget // 2, _CONTEXTS * context_bytes)
