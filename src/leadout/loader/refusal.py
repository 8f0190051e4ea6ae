"""Why a model does not fit, and the changes of flags under which it would."""

import math
from collections.abc import Iterator
from dataclasses import replace

from leadout.backends.device_memory import gibibytes
from leadout.checkpoints.room import bytes_beside, shortage
from leadout.config.engine import EngineOptions
from leadout.loader.fitting import fit
from leadout.loader.offload import copies_folder
from leadout.loader.plan import Plan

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
    if failed.slow_bytes > failed.slow_tier_bytes:
        problem = (
            f"the routed experts need {gibibytes(failed.slow_bytes)} {slow_tier(failed)}, "
            f"where {gibibytes(failed.slow_tier_bytes)} may be used"
        )
        on_disk = failed.slow_tier == "disk"
        if on_disk and (taken := bytes_beside(copies_folder(), failed.files.downloads())):
            problem += f" after the download of {gibibytes(taken)}"
    elif asked and asked < cache:
        problem = (
            f"a context of {failed.max_model_len:,} tokens needs {cache:,} bytes of cache, "
            f"but --kv-cache-memory-bytes is {asked:,}"
        )
    else:
        parts = {name: failed.parts[name] for name in failed.fixed_parts} | {
            "cache": asked or cache
        }
        problem = (
            f"a context of {failed.max_model_len:,} tokens needs {gibibytes(failed.total_bytes)} "
            f"({', '.join(f'{name} {gibibytes(size)}' for name, size in parts.items())}), "
            f"but {gibibytes(failed.usable_bytes)} may be used ({ceiling(failed)})"
        )
    if failed.steps:
        problem += ", even with " + " ".join(dict(_flags(failed)).values())
    if ways := list(_remedies(failed)):
        return f"{problem}. It fits {'; or '.join(ways)}"
    other = "--backend cpu" if failed.is_on_mlx else "more devices with --tensor-parallel-size"
    return f"{problem}. Use a smaller checkpoint, or {other}"


def slow_tier(plan: Plan) -> str:
    return "of the host's memory" if plan.memory.kind == "gpu" else f"in {copies_folder()}"


def ceiling(plan: Plan) -> str:
    """What sets the amount that may be used."""
    memory, share = plan.memory, plan.options.memory_ceiling
    if plan.usable_bytes == int(share * memory.total_bytes):
        return f"--gpu-memory-utilization {share:g} of {gibibytes(memory.total_bytes)}"
    if command := working_set_remedy(plan):
        return f"Metal's working set, which {command} raises"
    reserve = f", less {gibibytes(memory.reserve_bytes)} for the host"
    return (
        f"{gibibytes(memory.available_bytes)} available of {gibibytes(memory.total_bytes)}"
        f"{reserve if memory.reserve_bytes else ''}"
    )


def working_set_remedy(plan: Plan) -> str | None:
    """The command that lifts Metal's limit as far as the others allow, if that is the lowest."""
    unlimited = _without_working_set(plan).usable_bytes
    if unlimited > plan.usable_bytes:
        return f"`sudo sysctl iogpu.wired_limit_mb={-(-unlimited // 2**20)}`"
    return None


def _without_working_set(plan: Plan) -> Plan:
    return replace(plan, memory=replace(plan.memory, working_set_bytes=None))


def _flags(plan: Plan) -> Iterator[tuple[str, str]]:
    """By option, so that a later step replaces an earlier one."""
    return ((option, step.flag) for step in plan.steps for option in step.changes)


def _remedies(failed: Plan) -> Iterator[str]:
    """Each of these has been planned, and fits."""
    asked, options = failed.after(()), failed.given

    def fits(plan: Plan) -> bool:
        return fit(plan).fits

    if options.fit == "strict" and (auto := fit(asked.changed(fit="auto"))).fits:
        yield f"with {' '.join(dict(_flags(auto)).values())}, which --fit auto would choose"
    if longest := failed.longest_context():
        yield f"with --max-model-len {longest}"
    for name in _PINNING:
        given, default = getattr(options, name), getattr(EngineOptions, name)
        if given != default and fits(asked.changed(**{name: default})):
            yield f"without --{name.replace('_', '-')} {given}"
    if (command := working_set_remedy(asked)) and fits(_without_working_set(asked)):
        yield f"after {command}"
    share = math.ceil(100 * failed.total_bytes / max(asked.memory.total_bytes, 1)) / 100
    if share <= _MOST_UTILIZATION and fits(asked.changed(gpu_memory_utilization=share)):
        yield f"with --gpu-memory-utilization {share:g}"
    if fits(replace(asked, memory=replace(asked.memory, available_bytes=asked.memory.total_bytes))):
        yield "once other programs give up their memory"
    if (roomy := fit(replace(asked, slow_tier_bytes=2**60))).fits and roomy.offloads:
        yield f"with {gibibytes(roomy.slow_bytes)} {slow_tier(roomy)} free for routed experts"
    copying = replace(options.speculative, method="ngram", model=None)
    if asked.drafter and fits(asked.changed(speculative=copying)):
        yield "without the drafter"
    if fits(asked.changed(dense_precision="nvfp4")):
        yield "with --dense-precision nvfp4, at a clear cost in accuracy"
