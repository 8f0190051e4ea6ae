"""Fitting the context and the cache into the memory that may be used."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from leadout.engine.options import EngineOptions
from leadout.engine.resolve import Resolved
from leadout.errors import OptionError
from leadout.memory.cache_plan import MODEST_ROOM, CacheDemand, CachePlan, page_bytes
from leadout.memory.machine import DeviceMemory, gibibytes
from leadout.memory.workspace import workspace_bytes
from leadout.models.precision import matrices

log = logging.getLogger(__name__)

# Drafted rows in one round, over all requests. Each needs a row of logits.
MAX_DRAFT_ROWS = 128


_PREFILL_ROWS = 512


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """What is to be allocated, once every step to fit the memory has been taken."""

    resolved: Resolved
    prefill_rows: int
    max_round_rows: int
    max_model_len: int
    cache: CachePlan
    # Bytes on one device, by the names under which they are shown.
    parts: Mapping[str, int]


def fit(options: EngineOptions, resolved: Resolved, memory: DeviceMemory) -> Fitted:
    """Logs the plan and every change to the weights. `memory` is that of one device."""
    max_model_len, plan = plan_cache(options, resolved, memory)
    _announce(resolved, max_model_len, plan)
    return Fitted(
        resolved=resolved,
        prefill_rows=options.max_num_batched_tokens or _PREFILL_ROWS,
        max_round_rows=max_round_rows(options),
        max_model_len=max_model_len,
        cache=plan,
        parts={"weights": resolved.loaded_bytes, "cache": plan.nbytes},
    )


def max_round_rows(options: EngineOptions) -> int:
    return (options.max_num_batched_tokens or _PREFILL_ROWS) + options.max_num_seqs + MAX_DRAFT_ROWS


def plan_cache(
    options: EngineOptions, resolved: Resolved, memory: DeviceMemory
) -> tuple[int, CachePlan]:
    """The context length, and the cache for it."""
    budget = _cache_budget(options, resolved, memory)
    layers = [*resolved.layout.layers, *(resolved.drafter.layers if resolved.drafter else ())]
    demand = CacheDemand(
        page_bytes=page_bytes(layers, 1 if resolved.fp8_cache else 2),
        max_model_len=options.max_model_len or resolved.layout.max_positions,
        max_num_seqs=options.max_num_seqs,
        max_round_rows=max_round_rows(options),
        max_draft_tokens=resolved.draft_reach,
    )
    longest = demand.longest_context(budget)
    if longest < (options.max_model_len or 2):
        raise OptionError(
            f"a context of {demand.max_model_len} tokens needs {gibibytes(demand.least_bytes)} "
            f"of cache, and {gibibytes(budget)} is left for it, enough for {longest} tokens; "
            "lower --max-model-len or use --kv-cache-dtype fp8"
        )
    if not options.max_model_len:
        length = max(demand.longest_context(budget, MODEST_ROOM), longest // 2, 2)
        if length < demand.max_model_len:
            log.warning(
                "Using --max-model-len %d of the model's %d, as %s is left for the cache.",
                length,
                demand.max_model_len,
                gibibytes(budget),
            )
            demand = replace(demand, max_model_len=length)
    plan = demand.plan(budget, take_all=options.kv_cache_memory_bytes is not None)
    if plan.max_running < options.max_num_seqs:
        log.warning(
            "The cache has windows for %d requests at once, not --max-num-seqs %d; "
            "a lower --max-model-len leaves room for more.",
            plan.max_running,
            options.max_num_seqs,
        )
    return demand.max_model_len, plan


def _cache_budget(options: EngineOptions, resolved: Resolved, memory: DeviceMemory) -> int:
    weights, asked = resolved.loaded_bytes, options.kv_cache_memory_bytes
    workspace = workspace_bytes(
        resolved.layout,
        resolved.drafter,
        max_round_rows(options),
        options.max_num_seqs + MAX_DRAFT_ROWS,
    )
    ceiling = min(int(options.gpu_memory_utilization * memory.total_bytes), memory.available_bytes)
    if ceiling - weights - workspace < (asked or 1):
        without_drafter = (
            ' --speculative-config \'{"method": "ngram"}\',' if resolved.drafter else ""
        )
        raise OptionError(
            f"the weights need {gibibytes(weights)}, workspaces {gibibytes(workspace)} and the "
            f"cache {gibibytes(asked) if asked else 'more'}, but only {gibibytes(ceiling)} may be "
            f"used; try --quantization nvfp4, --dense-precision 8bit,{without_drafter} a lower "
            "--max-num-batched-tokens or a higher --gpu-memory-utilization"
        )
    return asked or ceiling - weights - workspace


def _announce(resolved: Resolved, max_model_len: int, plan: CachePlan) -> None:
    layout, conversion = resolved.layout, resolved.conversion
    converted = {role for matrix, role in matrices(layout) if conversion.target(matrix, role)}
    if "experts" in converted:
        what = "routed experts" if layout.is_mixture else "MLPs"
        log.info("Converting the %s to NVFP4 (--quantization nvfp4)", what)
    elif conversion.experts:
        log.warning("--quantization nvfp4 has no effect: no weights are left that it converts.")
    if "dense" in converted:
        log.info(
            "Converting attention, shared MLPs and the head to %s (--dense-precision %s; "
            "`checkpoint` keeps them as stored)",
            conversion.dense,
            conversion.dense,
        )
    if resolved.drafter and (precision := resolved.drafter_conversion.dense):
        log.info(
            'Converting the drafter to %s, which cannot change the output ("quantization": '
            '"none" in --speculative-config keeps it as stored)',
            precision,
        )
    log.info(
        "Memory: weights %s, %s cache up to %s; context %d tokens, %d requests at once",
        gibibytes(resolved.loaded_bytes),
        "FP8" if resolved.fp8_cache else "BF16",
        gibibytes(plan.nbytes),
        max_model_len,
        plan.max_running,
    )
