"""Telling the user of every step that was taken, and of every change to the weights."""

import logging
import shlex
from dataclasses import replace

from leadout.backends.device_memory import gibibytes
from leadout.loader.offload import asked_share, why_not
from leadout.loader.plan import Plan
from leadout.loader.refusal import working_set_remedy
from leadout.loader.weights import Weights

log = logging.getLogger(__name__)

# Reading and converting this much takes seconds longer than reading the plan would.
_SLOW_CONVERSION_BYTES = 8 * 10**9


def announce(plan: Plan) -> None:
    for step in plan.steps:
        log.warning("To fit the memory: %s (%s)", step.description, step.flag)
    if plan.steps and (command := working_set_remedy(plan)):
        log.warning("Metal's working set is the limit. %s raises it until a restart.", command)
    _announce_tiers(plan)
    conversion, experts = plan.conversion, _converted_experts(plan)
    if experts:
        what = "routed experts" if plan.files.layout.is_mixture else "MLPs"
        log.info(
            "Converting the %s to %s (--quantization %s)",
            what,
            "NVFP4" if conversion.experts == "nvfp4" else "8 bits",
            conversion.experts,
        )
    elif conversion.experts:
        log.warning(
            "--quantization %s has no effect: no weights are left that it converts.",
            conversion.experts,
        )
    if command := quantize_command(plan):
        log.info("This slows every start. To do it once: %s", command)
    if any(group.converted and group not in experts for group in plan.weights):
        log.info(
            "Converting attention, shared MLPs and the head to %s (--dense-precision %s; "
            "`checkpoint` keeps them as stored)",
            conversion.dense,
            conversion.dense,
        )
    if plan.drafter and (precision := plan.drafter_conversion.dense):
        log.info(
            'Converting the drafter to %s, which cannot change the output ("quantization": '
            '"none" in --speculative-config keeps it as stored)',
            precision,
        )
    if plan.cache.max_running < plan.options.max_num_seqs:
        log.warning(
            "The cache has windows for %d requests at once, not --max-num-seqs %d; "
            "a lower --max-model-len leaves room for more.",
            plan.cache.max_running,
            plan.options.max_num_seqs,
        )
    log.info(
        "Memory: %s, %s cache up to %s (%s tokens); context %d tokens, %d requests at once",
        ", ".join(f"{name} {gibibytes(size)}" for name, size in plan.fixed_parts.items()),
        plan.kv_cache_dtype,
        gibibytes(plan.cache.nbytes),
        f"{plan.cache.tokens:,}",
        plan.max_model_len,
        plan.cache.max_running,
    )


def quantize_command(plan: Plan) -> str | None:
    """The command that converts the experts once, where doing so at each start is slow."""
    source, ranks = plan.files.source, plan.options.tensor_parallel_size
    stored = ranks * sum(group.stored_bytes for group in _converted_experts(plan))
    # The copy of experts on disk holds them converted.
    if stored < _SLOW_CONVERSION_BYTES or plan.slow_tier == "disk":
        return None
    words = ["leadout", "quantize", source.name, "FOLDER"]
    if source.commit:
        words += ["--revision", source.commit]
    if plan.conversion.experts == "8bit":
        words += ["--format", "fp8"]
    return shlex.join(words)


def _announce_tiers(plan: Plan) -> None:
    options, on_gpu = plan.given, plan.memory.kind == "gpu"
    to_host = options.cpu_offload_gb or options.n_cpu_moe or options.cpu_tensors
    reason = why_not(options, plan.files, plan.memory)
    if reason and (to_host or options.expert_memory_bytes is not None):
        log.warning("The flags that place experts have no effect: %s.", reason)
    elif to_host and not on_gpu:
        log.warning("The flags that leave experts to the host have no effect without a GPU.")
    elif options.cpu_tensors and not asked_share(replace(options, n_cpu_moe=0), plan.files):
        log.warning("--override-tensor has no effect: it names no routed experts.")
    if plan.offloads:
        log.info(
            "Routed experts: the most used %s of %s stay %s. The output does not depend on it.",
            gibibytes(plan.fast_expert_bytes),
            gibibytes(plan.expert_bytes),
            "on the GPU, and the others in pinned memory" if on_gpu else "in memory",
        )


def _converted_experts(plan: Plan) -> list[Weights]:
    kind = "experts" if plan.files.layout.is_mixture else "mlps"
    return [group for group in plan.weights if group.kind == kind and group.converted]
