"""A plan as JSON values. These keys are public."""

from dataclasses import asdict
from typing import Any

from leadout.backends.paging import FULL, PAGE_TOKENS
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.loader.announce import advice, quantize_command
from leadout.loader.plan import Placement, Plan
from leadout.loader.refusal import obstacle
from leadout.loader.speed_bound import speed_bounds


def report(plan: Plan, *, here: bool = True, bandwidth: float | None = None) -> dict[str, Any]:
    """All but `checkpoint_bytes` is as it stands after the steps, and for one device."""
    files, demand, memory = plan.files, plan.demand, plan.machine.memory
    downloads = files.downloads(drafter=plan.drafter is not None)
    problem = obstacle(plan, here=here)
    return {
        "version": 1,
        "model": _source(files.source),
        "drafter": _source(plan.drafter.source) if plan.drafter else None,
        "checkpoint_bytes": files.checkpoint_bytes,
        "download_bytes": sum(each.nbytes for each in downloads),
        "memory": {
            "kind": memory.kind,
            "total_bytes": memory.total_bytes,
            "available_bytes": memory.available_bytes,
            "usable_bytes": memory.usable_bytes(plan.options.memory_ceiling),
        },
        "fits": not problem,
        "refusal": problem,
        "steps": [asdict(step) for step in plan.steps],
        "advice": advice(plan),
        "max_model_len": plan.max_model_len,
        "longest_context": plan.longest_context,
        "total_bytes": sum(plan.parts.values()),
        "parts": plan.parts,
        "weights": [group._asdict() for group in plan.weights],
        "placement": _placement(plan, plan.placement) if plan.placement else None,
        "bandwidth": bandwidth,
        "speed_bounds": speed_bounds(plan, bandwidth),
        "kv_cache_dtype": plan.kv_cache_dtype,
        "kv_bytes_per_token": demand.page_bytes.get(FULL, 0) // PAGE_TOKENS,
        "kv_cache_tokens": plan.cache.tokens if plan.fits else 0,
        "full_conversations": demand.conversations(plan.cache) if plan.fits else 0,
        "max_num_batched_tokens": plan.prefill_rows,
        "max_num_seqs": plan.cache.max_running if plan.fits else 0,
        "peak_bytes": plan.peak_bytes if plan.fits else None,
        "quantize_command": quantize_command(plan),
    }


def _placement(plan: Plan, placement: Placement) -> dict[str, Any]:
    not_fast = placement.expert_bytes - placement.fast_bytes
    return {
        "slow_tier": placement.tier.name,
        "expert_bytes": placement.expert_bytes,
        "fast_bytes": placement.fast_bytes,
        "slow_bytes": placement.slow_bytes,
        "slow_usable_bytes": plan.machine.slow_bytes,
        "most_bytes_per_token": min(sum(placement.row_bytes), not_fast),
    }


def _source(source: Checkpoint) -> dict[str, str | None]:
    return {"name": source.name, "commit": source.commit}
