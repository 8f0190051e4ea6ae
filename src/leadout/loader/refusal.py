"""Why a model does not fit, and the changes of flags under which it would."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from leadout.backends.device_memory import gibibytes
from leadout.checkpoints.room import bytes_beside, shortage
from leadout.config.engine import EngineOptions
from leadout.loader.fitting import STEPS, fit
from leadout.loader.machine import BOUNDLESS, Machine
from leadout.loader.plan import Placement, Plan

_PINNING = (
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "kv_cache_dtype",
    "quantization",
    "dense_precision",
    "expert_memory_bytes",
    "cpu_offload_gb",
    "n_cpu_moe",
)
_MOST_UTILIZATION = 0.98


def obstacle(plan: Plan, *, here: bool = True) -> str | None:
    """Why it cannot start, if it cannot. Only a start `here` downloads to this machine's disk."""
    problems = [None if plan.fits else refusal(plan), _disk_shortage(plan) if here else None]
    return ". Also, ".join(filter(None, problems)) or None


def _disk_shortage(plan: Plan) -> str | None:
    problem = shortage(plan.files.downloads(drafter=plan.drafter is not None))
    if problem and not shortage(plan.files.downloads(drafter=False)):
        return f"{problem}. It fits without the drafter"
    return problem


def refusal(failed: Plan) -> str:
    cache, asked = failed.demand.least_bytes, failed.options.kv_cache_memory_bytes
    machine, placement = failed.machine, failed.placement
    if placement and placement.slow_bytes > machine.slow_bytes:
        problem = (
            f"the routed experts need {_slow_room(placement)}, "
            f"where {gibibytes(machine.slow_bytes)} may be used"
        )
        folder = placement.tier.folder
        if folder and (taken := bytes_beside(folder, failed.files.downloads())):
            problem += f" after the download of {gibibytes(taken)}"
    elif asked and asked < cache:
        problem = (
            f"a context of {failed.max_model_len:,} tokens needs {cache:,} bytes of cache, "
            f"but --kv-cache-memory-bytes is {asked:,}"
        )
    else:
        parts = {name: failed.parts[name] for name in failed.fixed_parts}
        parts["cache"], share = asked or cache, failed.options.memory_ceiling
        problem = (
            f"a context of {failed.max_model_len:,} tokens needs {gibibytes(sum(parts.values()))} "
            f"({', '.join(f'{name} {gibibytes(size)}' for name, size in parts.items())}), "
            f"but {gibibytes(machine.memory.usable_bytes(share))} may be used "
            f"({machine.memory.ceiling(share)})"
        )
    if failed.steps:
        problem += f", even with {_flags(failed)}"
    if ways := list(_remedies(failed)):
        return f"{problem}. It fits {'; or '.join(ways)}"
    ranks = "more devices with --tensor-parallel-size"
    other = "--backend cpu" if machine.device.cpu_stands_in else ranks
    return f"{problem}. Use a smaller checkpoint, or {other}"


def _slow_room(placement: Placement) -> str:
    place = f"in {placement.tier.folder}" if placement.tier.folder else "of the host's memory"
    return f"{gibibytes(placement.slow_bytes)} {place}"


def _flags(plan: Plan) -> str:
    return " ".join(step.flag for step in plan.steps)


def _remedies(failed: Plan) -> Iterator[str]:
    """Each of these has been planned, and fits."""
    options, here, memory = failed.given, failed.machine, failed.machine.memory

    def planned(machine: Machine = here, **changes: Any) -> Plan:
        return fit(replace(options, **changes), failed.files, machine)

    if options.fit == "strict" and (auto := planned(fit="auto")).fits:
        yield f"with {_flags(auto)}, which --fit auto would choose"
    if (longest := failed.longest_context) and planned(max_model_len=longest).fits:
        yield f"with --max-model-len {longest}"
    for name in _PINNING:
        given, default = getattr(options, name), getattr(EngineOptions, name)
        if given != default and planned(**{name: default}).fits:
            yield f"without --{name.replace('_', '-')} {given}"
    command = memory.working_set_remedy(options.memory_ceiling)
    if command and planned(here.with_memory(replace(memory, working_set_bytes=None))).fits:
        yield f"after {command}"
    share = math.ceil(100 * sum(failed.parts.values()) / max(memory.total_bytes, 1)) / 100
    if share <= _MOST_UTILIZATION and planned(gpu_memory_utilization=share).fits:
        yield f"with --gpu-memory-utilization {share:g}"
    if planned(here.with_memory(memory.idle())).fits:
        yield "once other programs give up their memory"
    if (lighter := fit(options, failed.files, here, sized=here)).fits:
        names = {step.name for step in STEPS if step.precision}
        flags = " ".join(step.flag for step in lighter.steps if step.name in names)
        yield f"with {flags}, at some cost in accuracy"
    roomy = planned(replace(here, slow_bytes=BOUNDLESS, idle_slow_bytes=BOUNDLESS))
    if roomy.fits and roomy.placement:
        yield f"with {_slow_room(roomy.placement)} free for routed experts"
    ngram = replace(options.speculative, method="ngram", model=None)
    if failed.drafter and planned(speculative=ngram).fits:
        yield "without the drafter"
    for precision, cost in (("6bit", "a small"), ("5bit", "some"), ("nvfp4", "a clear")):
        if planned(dense_precision=precision).fits:
            yield f"with --dense-precision {precision}, at {cost} cost in accuracy"
            break
