"""Fitting the context and the cache into the memory that may be used."""

import logging
from dataclasses import replace

from leadout.engine.options import EngineOptions
from leadout.engine.resolve import Resolved
from leadout.errors import OptionError
from leadout.memory.cache_plan import MODEST_ROOM, CacheDemand, CachePlan, page_bytes
from leadout.memory.machine import DeviceMemory, gibibytes
from leadout.memory.workspace import workspace_bytes

log = logging.getLogger(__name__)

# Drafted rows in one round, over all requests. Each needs a row of logits.
MAX_DRAFT_ROWS = 128


def max_round_rows(options: EngineOptions) -> int:
    return options.max_num_batched_tokens + options.max_num_seqs + MAX_DRAFT_ROWS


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
