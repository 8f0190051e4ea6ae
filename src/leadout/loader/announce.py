"""Telling the user of every step that was taken, and of every change to the weights."""

import logging
import shlex

from leadout.backends.device_memory import gibibytes
from leadout.loader.plan import Plan
from leadout.loader.weights import Weights

log = logging.getLogger(__name__)

# Reading and converting this much takes seconds longer than reading the plan would.
_SLOW_CONVERSION_BYTES = 8 * 10**9


def announce(plan: Plan) -> None:
    for step in plan.steps:
        log.warning("To fit the memory: %s (%s)", step.description, step.flag)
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
        "FP8" if plan.kv_cache_dtype == "fp8" else "BF16",
        gibibytes(plan.cache.nbytes),
        f"{plan.cache.tokens:,}",
        plan.max_model_len,
        plan.cache.max_running,
    )


def quantize_command(plan: Plan) -> str | None:
    """The command that converts the experts once, where doing so at each start is slow."""
    source, ranks = plan.files.source, plan.options.tensor_parallel_size
    stored = ranks * sum(group.stored_bytes for group in _converted_experts(plan))
    if stored < _SLOW_CONVERSION_BYTES:
        return None
    words = ["leadout", "quantize", source.name, "FOLDER"]
    if source.commit:
        words += ["--revision", source.commit]
    if plan.conversion.experts == "8bit":
        words += ["--format", "fp8"]
    return shlex.join(words)


def _converted_experts(plan: Plan) -> list[Weights]:
    kind = "experts" if plan.files.layout.is_mixture else "mlps"
    return [group for group in plan.weights if group.kind == kind and group.converted]
