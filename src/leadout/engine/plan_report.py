"""A plan as JSON values. These keys are public."""

from typing import Any

from leadout.backends.interface import PAGE_TOKENS
from leadout.checkpoints.source import Source
from leadout.engine.budget import quantize_command
from leadout.engine.fitting import Plan
from leadout.engine.refusal import refusal


def report(made: Plan) -> dict[str, Any]:
    """All but `checkpoint_bytes` is as it stands after the steps, and for one device."""
    result = made.result
    resolved, demand, memory = result.resolved, result.demand, result.memory
    return {
        "version": 1,
        "model": _source(resolved.source),
        "drafter": _source(resolved.drafter_source) if resolved.drafter_source else None,
        "checkpoint_bytes": resolved.checkpoint_bytes,
        "memory": {
            "kind": memory.kind,
            "total_bytes": memory.total_bytes,
            "available_bytes": memory.available_bytes,
            "usable_bytes": result.usable_bytes,
        },
        "fits": result.fits,
        "refusal": None if result.fits else refusal(made),
        "steps": [
            {"name": step.name, "description": step.description, "flag": step.flag}
            for step in made.steps
        ],
        "max_model_len": result.max_model_len,
        "longest_context": result.longest_context(),
        "total_bytes": result.total_bytes,
        "parts": result.parts,
        "weights": [group._asdict() for group in result.weights],
        "kv_cache_dtype": "fp8" if resolved.fp8_cache else "bfloat16",
        "kv_bytes_per_token": demand.page_bytes.get(None, 0) // PAGE_TOKENS,
        "max_num_batched_tokens": result.prefill_rows,
        "max_num_seqs": result.cache.max_running if result.fits else 0,
        "peak_bytes": result.peak_bytes if result.fits else None,
        "quantize_command": quantize_command(result),
    }


def _source(source: Source) -> dict[str, str | None]:
    return {"name": source.name, "commit": source.commit}
