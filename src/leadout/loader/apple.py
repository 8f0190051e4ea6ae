"""Choosing between a Mac's GPU and its CPU, which reads more formats and can page experts."""

import logging
from dataclasses import replace

from leadout.backends.device_memory import DeviceMemory
from leadout.backends.mlx.device import has_metal
from leadout.backends.mlx.formats import FORMS
from leadout.config.engine import EngineOptions
from leadout.errors import OptionError
from leadout.loader.fitting import fit
from leadout.loader.offload import slow_tier_bytes
from leadout.loader.overheads import before_process
from leadout.loader.plan import Plan
from leadout.loader.refusal import refusal
from leadout.loader.resolve import ModelFiles
from leadout.loader.weights import group_alike

log = logging.getLogger(__name__)


def wants_mlx(options: EngineOptions) -> bool:
    return options.backend == "mlx" or (options.backend == "auto" and has_metal())


def asked_plan(
    options: EngineOptions, files: ModelFiles, memory: DeviceMemory, host_bytes: int | None = None
) -> Plan:
    """Before any step. Where `auto` would be MLX, which cannot serve, it is for the CPU."""
    memory = before_process(memory)
    plan = Plan(options, files, memory, slow_tier_bytes(files, memory, host_bytes))
    if not plan.is_on_mlx or not (reason := _why_not_mlx(plan)):
        return plan
    if options.backend == "mlx":
        raise OptionError(f"the mlx back end cannot run this: {reason}; use --backend cpu")
    log.warning("%s runs on the CPU and not on the GPU: %s.", files.source, reason)
    host = DeviceMemory(memory.total_bytes, memory.available_bytes)
    return replace(plan.changed(backend="cpu"), memory=host)


def _why_not_mlx(plan: Plan) -> str | None:
    options, files = plan.given, plan.files
    if options.tensor_parallel_size > 1:
        return "MLX has no tensor parallelism here"
    if options.w4a4:
        return "MLX has no 4-bit activations here"
    groups = [*files.matrix_groups, *(group_alike(plan.drafter.layout) if plan.drafter else ())]
    stored = {group.example.type_name for group in groups if group.example.is_quantized}
    if unknown := sorted(stored - FORMS.keys()):
        return f"MLX has no packed form of {', '.join(unknown).upper()} weights"
    if files.layout.has_uneven_experts:
        return "MLX stacks the experts of a layer, and these have several formats"
    if options.backend == "auto" and options.expert_memory_bytes is not None:
        return "only the CPU reads experts from disk, as --expert-memory-bytes asks"
    if options.backend == "auto" and not (fitted := fit(plan)).fits:
        return refusal(fitted)
    return None
