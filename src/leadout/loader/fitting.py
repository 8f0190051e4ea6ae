"""Choosing the least harmful steps that make a model fit. Each is a flag that was not given."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from leadout.cache.sizing import MODEST_ROOM
from leadout.loader.plan import FitStep, Plan
from leadout.loader.resolve import drafter_is_optional

# A context that nobody asked for is cut to this length before experts go to 4 bits,
_LONG_CONTEXT = 262144
# to this one before the drafter is dropped,
_WORKING_CONTEXT = 32768
# and never below this one.
_SHORTEST_CONTEXT = 1024
# A step that is not needed for one request is kept if it makes room for up to this many.
_SEVERAL_REQUESTS = 8
# A step that lengthens a shortened context by less than this share is not worth its harm.
_NEGLIGIBLE = 1 / 16


def fit(asked: Plan) -> Plan:
    """The plan with its steps. It may still not fit."""
    if asked.options.fit == "strict":
        return asked
    ladder, full = list(_ladder(asked)), asked.max_model_len
    # The fewest steps that reach the length which the next step is not worth raising.
    for count in range(len(ladder) + 1):
        following = ladder[count].name if count < len(ladder) else None
        enough = {
            "experts_nvfp4": _LONG_CONTEXT,
            "no_drafter": _WORKING_CONTEXT,
            None: _SHORTEST_CONTEXT,
        }.get(following, full)
        enough = full if asked.options.max_model_len else min(enough, full)
        if _context(asked.after(ladder[:count])) >= enough:
            steps = _needed(asked, ladder[:count], enough)
            length = _context(asked.after(steps))
            break
    else:
        steps = ladder
        length = asked.options.max_model_len or min(_SHORTEST_CONTEXT, full)
    if length < full:
        description = f"a context of {length:,} tokens, of the model's {full:,}"
        steps.append(_step("shorter_context", description, max_model_len=length))
    return asked.after(steps)


def _ladder(asked: Plan) -> Iterator[FitStep]:
    """The steps that the options leave open and that would save something, least harmful first."""
    options = asked.options
    experts = "routed experts" if asked.files.layout.is_mixture else "MLPs"

    def lightens(step: FitStep) -> bool:
        return asked.after([step]).fixed_parts["weights"] < asked.fixed_parts["weights"]

    for rows in asked.chunks[1:]:
        description = f"prefill chunks of {rows:,} tokens"
        yield _step("smaller_chunk", description, max_num_batched_tokens=rows)
    if options.kv_cache_dtype == "auto" and asked.kv_cache_dtype != "fp8":
        yield _step("fp8_kv", "the KV cache in FP8", kv_cache_dtype="fp8")
    to_8bit = _step("experts_8bit", f"unquantised {experts} to 8 bits", quantization="8bit")
    if convertible := not options.quantization and lightens(to_8bit):
        yield to_8bit
    description = "attention, shared MLPs and the head to 8 bits"
    dense = _step("dense_8bit", description, dense_precision="8bit")
    if options.dense_precision == "auto" and lightens(dense):
        yield dense
    if convertible:
        yield _step("experts_nvfp4", f"unquantised {experts} to NVFP4", quantization="nvfp4")
    if asked.drafter and drafter_is_optional(options.speculative):
        yield FitStep(
            "no_drafter",
            "copy drafting alone, without the model's drafter",
            shlex.join(["--speculative-config", '{"method": "ngram"}']),
            {"speculative": replace(options.speculative, method="ngram")},
        )


def _needed(asked: Plan, steps: list[FitStep], enough: int) -> list[FitStep]:
    """A later step can make an earlier one needless. The most harmful is taken back first."""
    reached = asked.after(steps)
    length = _context(reached)
    if length < asked.max_model_len:
        length = max(length - int(length * _NEGLIGIBLE), enough)
    requests = min(reached.changed(max_model_len=length).cache.max_running, _SEVERAL_REQUESTS)
    for step in reversed(steps):
        others = [other for other in steps if other is not step]
        without = asked.after(others)
        if (
            _context(without) >= length
            and without.changed(max_model_len=length).cache.max_running >= requests
            and not _implies(without, step)
        ):
            steps = others
    return steps


def _implies(plan: Plan, step: FitStep) -> bool:
    """8-bit dense weights come with 4-bit experts anyway, and are still worth naming."""
    return step.name == "dense_8bit" and plan.conversion.dense == "8bit"


def _context(plan: Plan) -> int:
    """The length that would be served. Unless it was asked for, it leaves room for others."""
    longest = plan.longest_context()
    if not plan.options.max_model_len:
        floor = min(longest, _SHORTEST_CONTEXT)
        longest = max(plan.longest_context(MODEST_ROOM), longest // 2, floor)
    return min(longest, plan.max_model_len)


def _step(name: str, description: str, **change: object) -> FitStep:
    [(option, value)] = change.items()
    return FitStep(name, description, f"--{option.replace('_', '-')} {value}", change)
