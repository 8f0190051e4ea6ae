"""`leadout fit`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from leadout.cli.flags import sources, table, values
from leadout.cli.flags.foreign import FOREIGN
from leadout.cli.flags.parser import Flag, Parser
from leadout.cli.flags.settings import resolve
from leadout.config.engine import EngineOptions
from leadout.errors import OptionError
from leadout.tools.bench.text import printable

if TYPE_CHECKING:
    from leadout.backends.description import Description

SUMMARY = "Plan a model's memory from its headers, for this machine or another."

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([KMGT])(i?B)?|B)?", re.IGNORECASE)
_LEAST_BYTES = 2**20
_LABELS = {
    "experts": "routed experts",
    "mlps": "dense MLPs",
    "kv_cache": "KV cache",
    "windows": "windows, states",
    "spare_cache": "rest of the cache",
    "process": "the program",
}
_SLOW_TIERS = {"host": "in the host's memory", "disk": "on disk"}


def _size(value: str) -> int:
    """GB are powers of 1000 and GiB of 1024. A bare letter is read as in vLLM: G is GiB."""
    if match := _SIZE.fullmatch(value.strip()):
        number, letter, unit = match[1], match[2] or "", (match[3] or "").lower()
        base = 1024 if unit == "ib" or (not unit and letter.isupper()) else 1000
        size = int(Decimal(number) * base ** (" KMGT".index(letter.upper() or " ")))
        if size >= _LEAST_BYTES:
            return size
    raise ValueError(f"must be a size with its unit, such as 96GiB or 128GB, not {value!r}")


def _rate(value: str) -> int:
    try:
        return _size(value.strip().removesuffix("/s"))
    except ValueError:
        raise ValueError(f"must be bytes a second, such as 273GB/s, not {value!r}") from None


_OWN_FLAGS = (
    Flag("--memory", _size, "plan for a device with this much, such as 96GiB, all available"),
    Flag("--host-memory", _size, "plan for a GPU whose host has this much, such as 128GiB"),
    Flag("--bandwidth", _rate, "the memory's, such as 273GB/s; by default it is measured"),
    Flag("--config", values.location, "a YAML file of flags, as for serve"),
    Flag("--recipe", values.location, "a recipe, as for serve"),
    Flag("--json", values.boolean, "print the plan as JSON"),
)
_SHOWN = (
    "model",
    "memory and batching",
    "experts beyond the memory",
    "several devices",
    "speculation",
)


def parser() -> Parser:
    """It takes all the flags of `serve`, so that a command can be pasted as it is."""
    shown = {title: table.INFERENCE[title] for title in _SHOWN}
    others = [flag for title in table.INFERENCE.keys() - shown for flag in table.INFERENCE[title]]
    hidden = [replace(flag, help="") for flag in (*others, *table.SERVER, *FOREIGN)]
    return Parser("leadout fit", SUMMARY, {"planning": (*_OWN_FLAGS, *hidden), **shown})


def run(words: Sequence[str]) -> int:
    arguments = sources.gather(parser(), words)
    given, launch = arguments.settings(), resolve(arguments)
    launch.announce()
    report, lines = _plan(launch.engine, *map(given.get, ("memory", "host_memory", "bandwidth")))
    print(json.dumps(report, indent=2) if given.get("json") else "\n".join(lines))
    return 0 if report["fits"] else 1


def _plan(
    options: EngineOptions, size: int | None, host_size: int | None, bandwidth: float | None
) -> tuple[dict[str, Any], Iterator[str]]:
    # Imported late: they bring in torch, which --help should not wait for.
    from leadout.loader.choice import accepts, fit_here
    from leadout.loader.fitting import fit
    from leadout.loader.machine import measure
    from leadout.loader.plan import Plan
    from leadout.loader.report import report
    from leadout.loader.resolve import resolve
    from leadout.loader.speed_bound import measure_bandwidth
    from leadout.loader.survey import survey

    devices = _devices(options, size, host_size)

    def planned(chosen: EngineOptions, *, probe: bool = False) -> Plan:
        files = resolve(chosen)
        machines = (measure(device, files, host_size) for device in devices)
        machine = next(each for each in machines if accepts(chosen, files, each))
        return (fit_here if probe else fit)(chosen, files, machine)

    if surveyed := survey(options, planned, here=not size):
        return surveyed, _survey_lines(surveyed)
    plan = planned(options, probe=not (size or host_size))
    bandwidth = bandwidth or (None if size else measure_bandwidth(plan))
    values = report(plan, here=not size, bandwidth=bandwidth)
    return values, _lines(values, plan.machine.memory.ceiling(options.memory_ceiling))


def _devices(
    options: EngineOptions, size: int | None, host_size: int | None
) -> "list[Description]":
    """Those of this machine, or of the one that the sizes describe, best first."""
    from leadout.backends.device_memory import DeviceMemory
    from leadout.backends.mlx.device import mac_memory
    from leadout.backends.select import describe, offers, wants_mlx

    name = options.backend
    if host_size and name not in ("auto", "cuda"):
        raise OptionError("--host-memory is for a GPU; on a CPU or a Mac, --memory is the host's")
    if size and (host_size or name == "cuda"):
        devices = [describe("cuda", DeviceMemory(size, size, "gpu"))]
    elif size and wants_mlx(options):
        devices = [describe("mlx", mac_memory(size))]
    elif size and name != "auto":
        devices = [describe(name, DeviceMemory(size, size))]
    else:
        # A pasted command may have flags that only another machine's device takes.
        plain = replace(options, activation_precision="auto", enforce_eager=False)
        devices = [offer.description for offer in offers(plain)]
        if size:
            memory = replace(devices[0].memory, total_bytes=size, available_bytes=size)
            devices[0] = replace(devices[0], memory=memory)
    if host_size and devices[0].memory.is_hosts:
        raise OptionError("--host-memory needs a discrete GPU, or --memory for the size of one")
    if host := host_size or (size if devices[0].memory.is_hosts else None):
        devices[1:] = [describe("cpu", DeviceMemory(host, host))]
    return devices


def _survey_lines(survey: Mapping[str, Any]) -> Iterator[str]:
    width = max(len(file["file"]) for file in survey["files"])
    for file in survey["files"]:
        if file["verdict"] == "fits":
            verdict = f"fits, with a context of {file['plan']['max_model_len']:,} tokens"
            if placement := file["plan"]["placement"]:
                slow = 1 - placement["fast_bytes"] / placement["expert_bytes"]
                verdict += f" and {slow:.0%} of its experts {_SLOW_TIERS[placement['slow_tier']]}"
        elif file["verdict"] == "too_large" and file["plan"]["peak_bytes"]:
            verdict = "fits the memory, but not the disk"
        elif file["verdict"] == "too_large":
            verdict = f"does not fit: it needs {file['plan']['total_bytes'] / 1e9:.2f} GB"
        else:  # the remedy would repeat on every line
            verdict = f"{file['verdict']}: {printable(file['reason'].partition('; ')[0])}"
        yield f"{file['file']:{width}}{file['bytes'] / 1e9:9.2f} GB  {verdict}"
    yield f"\nFor one file's plan, give {survey['model']['name']}:QUANT or add --hf-file."


def _lines(report: Mapping[str, Any], ceiling: str) -> Iterator[str]:
    yield _row("Checkpoint", report["checkpoint_bytes"])
    if report["download_bytes"]:
        yield _row("To download", report["download_bytes"])
    yield _row("May be used", report["memory"]["usable_bytes"], ceiling)
    if report["steps"]:
        yield "\nSteps, least harmful first:"
        yield from (f"  {step['description']} ({step['flag']})" for step in report["steps"])
    yield f"\nOne request of {report['max_model_len']:,} tokens needs, on one device:"
    placement = report["placement"]
    if placement:
        share = f"the most used {placement['fast_bytes'] / placement['expert_bytes']:.0%}"
        yield _row("  routed experts", placement["fast_bytes"], share)
    for group in report["weights"]:
        if placement and group["kind"] == "experts":
            continue
        formats = dict.fromkeys((group["stored_as"], group["loaded_as"]))
        label = _LABELS.get(group["kind"], group["kind"])
        yield _row(f"  {label}", group["loaded_bytes"], " to ".join(formats))
    each = report["kv_bytes_per_token"] / 1024
    notes = {
        "kv_cache": f"{report['kv_cache_dtype']}, {each:g} KiB a token",
        "workspaces": f"prefill chunks of {report['max_num_batched_tokens']:,}",
    }
    for name, size in report["parts"].items():
        if name != "weights":
            yield _row(f"  {_LABELS.get(name, name)}", size, notes.get(name, ""))
    yield _row("  total", report["total_bytes"])
    if placement:
        yield from _slow_tier_lines(placement)
    if not report["fits"]:
        yield f"\nIt does not fit: {report['refusal']}."
        return
    note = f"with a cache of {report['kv_cache_tokens']:,} tokens"
    yield _row("At most", report["peak_bytes"], note)
    yield from _speed_lines(report["speed_bounds"], report["bandwidth"])
    yield (
        f"\nIt fits. The cache holds {report['full_conversations']:g} conversation(s) of "
        f"{report['max_model_len']:,} tokens, and up to {report['max_num_seqs']} shorter ones run "
        f"at once.\nThese settings allow up to {report['longest_context']:,} tokens."
    )
    if report["advice"]:
        yield f"{report['advice']}."
    if command := report["quantize_command"]:
        yield f"Converting the experts slows every start. To do it once: {command}"


def _speed_lines(bounds: Sequence[Mapping[str, Any]], bandwidth: float | None) -> Iterator[str]:
    yield "\nThe weights that each token reads" + (
        f", and a bound on decoding without drafts at {bandwidth / 1e9:,.0f} GB/s:"
        if bandwidth
        else " (add --bandwidth for a bound on the speed):"
    )
    for bound in bounds:
        most = bound["most_tokens_per_second"]
        speed = f"  at most {most:,.1f} tokens a second" if most else ""
        yield f"  {bound['flag'] or 'as planned':30}{bound['bytes_per_token'] / 1e9:8.2f} GB{speed}"


def _slow_tier_lines(placement: Mapping[str, Any]) -> Iterator[str]:
    yield f"\nThe other routed experts are {_SLOW_TIERS[placement['slow_tier']]}:"
    yield _row("  they need", placement["slow_bytes"])
    yield _row("  may be used", placement["slow_usable_bytes"])
    yield _row("  a token moves", placement["most_bytes_per_token"], "at worst") + "\n"


def _row(label: str, size: int, note: str = "") -> str:
    return f"{label:20}{size / 2**30:8.2f} GiB{size / 1e9:8.2f} GB  {note}".rstrip()
