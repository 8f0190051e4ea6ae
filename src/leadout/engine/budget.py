"""The plan that a server runs before it downloads or allocates any weight."""

import logging
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

from leadout.checkpoints.source import fetch_weights
from leadout.engine.fitting import Plan, plan
from leadout.engine.footprint import MAX_DRAFT_ROWS, Footprint
from leadout.engine.options import EngineOptions
from leadout.engine.refusal import refusal
from leadout.engine.resolve import Resolved, drafter_is_optional
from leadout.errors import CheckpointError, OptionError
from leadout.memory.cache_plan import CachePlan
from leadout.memory.machine import DeviceMemory, gibibytes
from leadout.memory.weights import Weights

__all__ = ["MAX_DRAFT_ROWS", "Fitted", "fit", "quantize_command"]

log = logging.getLogger(__name__)

# Reading and converting this much takes seconds longer than reading the result would.
_SLOW_CONVERSION_BYTES = 8 * 10**9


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
    """Plans, logs every step and change to the weights, and only then downloads them.

    `memory` is that of one device. Raises `OptionError` where nothing fits.
    """
    made = plan(Footprint.of(options, resolved, memory))
    if not made.result.fits:
        raise OptionError(refusal(made))
    if drafter := made.result.resolved.drafter_source:
        try:
            fetch_weights(drafter)
        except CheckpointError as error:
            if not drafter_is_optional(options.speculative):
                raise
            log.warning("Going on with copy drafting alone. The model's drafter failed: %s.", error)
            copying = replace(options, speculative=replace(options.speculative, method="ngram"))
            return fit(copying, resolved.under(copying), memory)
    _announce(made)
    fetch_weights(resolved.source)
    result = made.result
    return Fitted(
        resolved=result.resolved,
        prefill_rows=result.prefill_rows,
        max_round_rows=result.max_round_rows,
        max_model_len=result.max_model_len,
        cache=result.cache,
        parts={**result.fixed_parts, "cache": result.cache.nbytes},
    )


def quantize_command(footprint: Footprint) -> str | None:
    """The command that converts the experts once, where doing so at each start is slow."""
    resolved, ranks = footprint.resolved, footprint.options.tensor_parallel_size
    stored = ranks * sum(group.stored_bytes for group in _converted_experts(footprint))
    if stored < _SLOW_CONVERSION_BYTES:
        return None
    words = ["leadout", "quantize", resolved.source.name, "FOLDER"]
    if resolved.source.commit:
        words += ["--revision", resolved.source.commit]
    if resolved.conversion.experts == "8bit":
        words += ["--format", "fp8"]
    return shlex.join(words)


def _converted_experts(footprint: Footprint) -> list[Weights]:
    kind = "experts" if footprint.resolved.layout.is_mixture else "mlps"
    return [group for group in footprint.weights if group.kind == kind and group.converted]


def _announce(made: Plan) -> None:
    result, resolved = made.result, made.result.resolved
    for step in made.steps:
        log.warning("To fit the memory: %s (%s)", step.description, step.flag)
    conversion, experts = resolved.conversion, _converted_experts(result)
    if experts:
        what = "routed experts" if resolved.layout.is_mixture else "MLPs"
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
    if command := quantize_command(result):
        log.info("This slows every start. To do it once: %s", command)
    if any(group.converted and group not in experts for group in result.weights):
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
    if result.cache.max_running < result.options.max_num_seqs:
        log.warning(
            "The cache has windows for %d requests at once, not --max-num-seqs %d; "
            "a lower --max-model-len leaves room for more.",
            result.cache.max_running,
            result.options.max_num_seqs,
        )
    log.info(
        "Memory: %s, %s cache up to %s; context %d tokens, %d requests at once",
        ", ".join(f"{name} {gibibytes(size)}" for name, size in result.fixed_parts.items()),
        "FP8" if resolved.fp8_cache else "BF16",
        gibibytes(result.cache.nbytes),
        result.max_model_len,
        result.cache.max_running,
    )
