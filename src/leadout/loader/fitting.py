"""The one search for a plan that fits. It takes `STEPS` in order, and stops once one does.

No step lengthens the context or adds bits, and neither kind is ever taken back. More memory stops
the search sooner, so it never gives a shorter context or fewer bits.
"""

import shlex
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any, Literal

from leadout.backends.device_memory import DeviceMemory, gibibytes
from leadout.cache.sizing import MODEST_ROOM
from leadout.config.engine import EngineOptions
from leadout.loader.estimate import chunks, estimate
from leadout.loader.machine import BOUNDLESS, Machine
from leadout.loader.overheads import weight_rounding
from leadout.loader.plan import FitStep, Plan
from leadout.loader.resolve import ModelFiles, drafter_is_optional

LONG_CONTEXT, WORKING_CONTEXT, SHORTEST_CONTEXT = 131072, 32768, 1024
# Of the room for experts, so much may go to a context beyond the working one, and as much to longer
# chunks. Each chunk moves every slow expert, so their length sets a prefill's speed.
_SHARE_BESIDE_EXPERTS = 1 / 4


@dataclass(frozen=True, kw_only=True)
class Step:
    """It changes one option, unless that was given."""

    name: str
    option: str
    saves: Literal["cache", "weights", "both"]
    describe: Callable[[Plan], str]
    # The option's value, if the step lowers a precision.
    precision: str | None = None
    # Its lasting change, given the steps so far.
    lower: Callable[[Plan, Sequence["Step"]], Plan] = lambda plan, taken: plan
    # A step that only costs speed has ways instead, best first. They are tried again after each
    # later step, which may make them needless.
    ways: Callable[[Plan], Iterable[Plan]] | None = None


def fit(
    given: EngineOptions, files: ModelFiles, machine: Machine, sized: Machine | None = None
) -> Plan:
    """It may still not fit. Precisions are chosen for `sized`, by default the idle machine."""
    if given.gpu_memory_utilization_gb and given.gpu_memory_utilization is None:
        share = given.gpu_memory_utilization_gb * 2**30 / machine.memory.total_bytes
        given = replace(given, gpu_memory_utilization=min(share, 1))
    plan = estimate(given, files, machine)
    if given.fit == "strict":
        return plan
    steps, stages = list(STEPS), []
    if given.kv_cache_memory_bytes:
        # Such a cache alone limits the context, and a shorter one would free no memory.
        vast = machine.with_memory(DeviceMemory(BOUNDLESS, BOUNDLESS, machine.memory.kind))
        cache_steps = [step for step in STEPS if step.saves != "weights"]
        stages.append((replace(vast, slow_bytes=BOUNDLESS), cache_steps))
        steps = [step for step in STEPS if step.saves != "cache"]
    stages.append((sized or machine.idle(), steps))
    stages.append((machine, [step for step in steps if not step.precision]))
    taken: list[Step] = []
    for stage, open_steps in stages:
        plan = _revised(replace(plan, machine=stage))
        found = _best(plan, taken)
        for step in open_steps:
            if found:
                break
            taken = [each for each in STEPS if each is step or each in taken]
            if (lowered := step.lower(plan, taken)) is not plan or step.ways:
                found = _best(plan := lowered, taken)
        if not found:
            *_, leanest = _ways(plan, [step for step in taken if step.name != "placement"])
            return _with_steps(_revised(replace(leanest, machine=machine)))
    assert found
    return _with_steps(found)


def _revised(plan: Plan, **changes: Any) -> Plan:
    options = replace(plan.options, **changes)
    return replace(estimate(options, plan.files, plan.machine), given=plan.given)


def _ways(plan: Plan, taken: Sequence[Step]) -> Iterator[Plan]:
    """Every combination of the steps' ways, the least harmful first."""
    if not taken:
        yield plan
        return
    ways = taken[-1].ways
    for way in chain([plan], ways(plan) if ways else ()):
        yield from _ways(way, taken[:-1])


def _best(plan: Plan, taken: Sequence[Step]) -> Plan | None:
    """Unless the context was asked for, a way with windows for several requests is preferred."""
    first = None
    for way in _ways(plan, taken):
        if way.cache_budget >= _wanted(way):
            if plan.given.max_model_len or way.cache_budget >= way.demand.bytes_with(MODEST_ROOM):
                return way
            first = first or way
    return first


def _wanted(plan: Plan) -> int:
    """The least cache. A context that nobody asked for gives up to half of it to other requests."""
    demand = plan.demand
    if plan.given.max_model_len or plan.max_model_len <= SHORTEST_CONTEXT:
        return demand.least_bytes
    doubled = replace(demand, max_model_len=2 * plan.max_model_len)
    return min(demand.bytes_with(MODEST_ROOM), doubled.least_bytes)


def _with_steps(plan: Plan) -> Plan:
    steps: dict[str, FitStep] = {}
    for step in reversed(STEPS):
        value = getattr(plan.options, step.option)
        if value != getattr(plan.given, step.option) and step.precision in (None, value):
            words = [f"--{step.option.replace('_', '-')}", str(value)]
            if step.option == "speculative":
                words = ["--speculative-config", f'{{"method": "{value.method}"}}']
            steps.setdefault(step.name, FitStep(step.name, step.describe(plan), shlex.join(words)))
    return replace(plan, steps=[*reversed(steps.values())])


def _precision(name: str, option: str, value: str, description: str) -> Step:
    def size(plan: Plan) -> int:
        return sum(each.loaded_bytes for each in plan.weights) + plan.demand.least_bytes

    def lower(plan: Plan, taken: Sequence[Step]) -> Plan:
        if getattr(plan.given, option) != getattr(EngineOptions, option):
            return plan
        return min(plan, _revised(plan, **{option: value}), key=size)

    def describe(plan: Plan) -> str:
        return description.format("routed experts" if plan.files.layout.is_mixture else "MLPs")

    saves: Literal["cache", "weights"] = "cache" if option == "kv_cache_dtype" else "weights"
    return Step(
        name=name, option=option, saves=saves, describe=describe, precision=value, lower=lower
    )


def _shorter_context(floor: int, *, at_full_speed: bool = False) -> Step:
    def lower(plan: Plan, taken: Sequence[Step]) -> Plan:
        if plan.given.max_model_len or plan.max_model_len <= floor:
            return plan

        def fails(length: int) -> bool:
            return not _best(_revised(plan, max_model_len=length), () if at_full_speed else taken)

        lengths = range(floor, plan.max_model_len, SHORTEST_CONTEXT)
        if fails(floor):
            return _revised(plan, max_model_len=floor)
        return _revised(plan, max_model_len=lengths[bisect_left(lengths, True, 1, key=fails) - 1])

    def describe(plan: Plan) -> str:
        most = plan.files.layout.max_positions
        return f"a context of {plan.max_model_len:,} tokens, of the model's {most:,}"

    return Step(
        name="shorter_context",
        option="max_model_len",
        saves="cache",
        describe=describe,
        lower=lower,
    )


def _smaller_chunks(plan: Plan) -> Iterator[Plan]:
    if not plan.options.max_num_batched_tokens:
        for rows in chunks(plan.machine.device.sizes, plan.placement)[1:]:
            yield _revised(plan, max_num_batched_tokens=rows)


def _placements(plan: Plan) -> Iterator[Plan]:
    """Later ones hold more experts, for a slow tier that has too little room."""
    given = plan.given
    if given.expert_memory_bytes is not None:
        return
    if not (placement := (bare := _revised(plan, expert_memory_bytes=0)).placement):
        return
    is_asked = given.max_model_len or given.kv_cache_memory_bytes
    is_dear = bare.demand.bytes_with(MODEST_ROOM) > _SHARE_BESIDE_EXPERTS * bare.room_bytes
    if is_dear and not is_asked and plan.max_model_len > WORKING_CONTEXT:
        return
    chunked = [bare, *_smaller_chunks(bare)]
    least_room = (1 - _SHARE_BESIDE_EXPERTS) * chunked[-1].room_bytes
    least_fast = max(placement.row_bytes) if placement.tier.needs_a_row else 0
    for is_roomy, each in product((True, False), chunked):
        cache = each.demand.bytes_with(MODEST_ROOM) if is_roomy else _wanted(each)
        left = each.room_bytes - (given.kv_cache_memory_bytes or cache)
        fast = min(left - weight_rounding(left), placement.expert_bytes - 1)
        if each.room_bytes >= least_room and fast >= least_fast:
            yield _revised(each, expert_memory_bytes=fast)


def _describe_placement(plan: Plan) -> str:
    assert plan.placement
    tier, fast = plan.placement.tier, gibibytes(plan.placement.fast_bytes)
    return f"{fast} of the routed experts {tier.fast_place}, and the others {tier.slow_place}"


def _without_drafter(plan: Plan) -> Iterator[Plan]:
    if plan.drafter and drafter_is_optional(config := plan.given.speculative):
        yield _revised(plan, speculative=replace(config, method="ngram"))


STEPS: Sequence[Step] = (
    Step(
        name="smaller_chunk",
        option="max_num_batched_tokens",
        saves="both",
        describe=lambda plan: f"prefill chunks of {plan.prefill_rows:,} tokens",
        ways=_smaller_chunks,
    ),
    _precision("int8_kv", "kv_cache_dtype", "int8", "the KV cache in int8"),
    _precision("experts_8bit", "quantization", "8bit", "unquantised {} to 8 bits"),
    _precision(
        "dense_8bit", "dense_precision", "8bit", "attention, shared MLPs and the head to 8 bits"
    ),
    _shorter_context(LONG_CONTEXT, at_full_speed=True),
    Step(
        name="placement",
        option="expert_memory_bytes",
        saves="weights",
        describe=_describe_placement,
        ways=_placements,
    ),
    _shorter_context(WORKING_CONTEXT),
    Step(
        name="no_drafter",
        option="speculative",
        saves="both",
        describe=lambda plan: "ngram drafting alone, without the model's drafter",
        ways=_without_drafter,
    ),
    _precision("experts_nvfp4", "quantization", "nvfp4", "unquantised {} to NVFP4"),
    _shorter_context(SHORTEST_CONTEXT),
)
