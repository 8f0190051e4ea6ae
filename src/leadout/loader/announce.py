"""Telling the user of every step that was taken, and of every change to the weights."""

import logging
import shlex
from dataclasses import replace

from leadout.backends.device_memory import gibibytes
from leadout.loader.estimate import asked_share, slow_tier
from leadout.loader.fitting import fit
from leadout.loader.plan import Plan
from leadout.loader.weights import Weights

log = logging.getLogger(__name__)

# Reading and converting this much takes seconds longer than reading the plan would.
_SLOW_CONVERSION_BYTES = 8 * 10**9


def announce(plan: Plan) -> None:
    for step in plan.steps:
        log.warning("To fit the memory: %s (%s)", step.description, step.flag)
    command = plan.machine.memory.working_set_remedy(plan.options.memory_ceiling)
    if plan.steps and command:
        log.warning("Metal's working set is the limit. %s raises it until a restart.", command)
    _announce_tiers(plan)
    if better := advice(plan):
        log.info("%s.", better)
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
            "The cache has room for %d requests at once, not --max-num-seqs %d; "
            "a lower --max-model-len leaves room for more.",
            plan.cache.max_running,
            plan.options.max_num_seqs,
        )
    log.info(
        "Memory: %s, %s cache up to %s (%s tokens); context %d tokens. "
        "The cache holds %g conversation(s) of that length, and up to %d shorter ones run at once.",
        ", ".join(f"{name} {gibibytes(size)}" for name, size in plan.fixed_parts.items()),
        plan.kv_cache_dtype,
        gibibytes(plan.cache.nbytes),
        f"{plan.cache.tokens:,}",
        plan.max_model_len,
        plan.demand.conversations(plan.cache),
        plan.cache.max_running,
    )


def advice(plan: Plan) -> str | None:
    """What 4-bit experts would gain, where nobody has chosen their precision."""
    is_4_bit = plan.conversion.experts == "nvfp4"
    if not plan.fits or plan.given.quantization or not (is_4_bit or plan.placement):
        return None
    other = fit(replace(plan.given, quantization="nvfp4"), plan.files, plan.machine)
    if not other.fits or not _converted_experts(other):
        return None
    if is_4_bit:
        longer = f"--quantization nvfp4 would give a context of {other.max_model_len:,} tokens"
        return longer if other.max_model_len > plan.max_model_len else None
    assert plan.placement
    before, after = (
        each.expert_bytes - each.fast_bytes if each else 0
        for each in (plan.placement, other.placement)
    )
    faster = (
        f"--quantization nvfp4 would be faster but less accurate, with {gibibytes(after)} of "
        f"routed experts {plan.placement.tier.slow_place} instead of {gibibytes(before)}"
    )
    return faster if after < before else None


def quantize_command(plan: Plan) -> str | None:
    """The command that converts the experts once, where doing so at each start is slow."""
    source, ranks = plan.files.source, plan.options.tensor_parallel_size
    stored = ranks * sum(group.stored_bytes for group in _converted_experts(plan))
    # The copy of experts on disk holds them converted.
    if stored < _SLOW_CONVERSION_BYTES or (plan.placement and plan.placement.tier.folder):
        return None
    words = ["leadout", "quantize", source.name, "FOLDER"]
    if source.commit:
        words += ["--revision", source.commit]
    if plan.conversion.experts == "8bit":
        words += ["--format", "fp8"]
    return shlex.join(words)


def _announce_tiers(plan: Plan) -> None:
    options, layout = plan.given, plan.files.layout
    to_host = options.cpu_offload_gb or options.n_cpu_moe or options.cpu_tensors
    if isinstance(tier := slow_tier(options, layout, plan.machine.device), str):
        if to_host or options.expert_memory_bytes is not None:
            log.warning("The flags that place experts have no effect: %s.", tier)
    elif to_host and tier.folder:
        log.warning("The flags that leave experts to the host have no effect without a GPU.")
    elif options.cpu_tensors and not asked_share(replace(options, n_cpu_moe=0), layout):
        log.warning("--override-tensor has no effect: it names no routed experts.")
    if placement := plan.placement:
        log.info(
            "Routed experts: the most used %s of %s stay %s. The output does not depend on it.",
            gibibytes(placement.fast_bytes),
            gibibytes(placement.expert_bytes),
            placement.tier.fast_place,
        )


def _converted_experts(plan: Plan) -> list[Weights]:
    kind = "experts" if plan.files.layout.is_mixture else "mlps"
    return [group for group in plan.weights if group.kind == kind and group.converted]
