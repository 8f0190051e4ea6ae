"""`leadout fit`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from leadout.cli.flags import sources, table, values
from leadout.cli.flags.foreign import FOREIGN
from leadout.cli.flags.parser import Flag, Parser
from leadout.cli.flags.settings import resolve
from leadout.config.engine import EngineOptions
from leadout.errors import OptionError
from leadout.tools.bench.text import printable

SUMMARY = "Plan a model's memory from its headers, for this machine or another."

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([KMGT])(i?B)?|B)?", re.IGNORECASE)
_LEAST_BYTES = 2**20
_LABELS = {
    "experts": "routed experts",
    "mlps": "dense MLPs",
    "kv_cache": "KV cache",
    "windows": "window layers' KV",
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


_OWN_FLAGS = (
    Flag("--memory", _size, "plan for a device with this much, such as 96GiB, all available"),
    Flag("--host-memory", _size, "plan for a GPU whose host has this much, such as 128GiB"),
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
    report, lines = _plan(launch.engine, given.get("memory"), given.get("host_memory"))
    print(json.dumps(report, indent=2) if given.get("json") else "\n".join(lines))
    return 0 if report["fits"] else 1


def _plan(
    options: EngineOptions, size: int | None, host_size: int | None
) -> tuple[dict[str, Any], Iterator[str]]:
    # Imported late: they bring in torch, which --help should not wait for.
    from leadout.backends.device_memory import DeviceMemory, device_memory
    from leadout.backends.mlx.device import mac_memory, mlx_memory
    from leadout.backends.select import create_backend
    from leadout.loader import refusal, report
    from leadout.loader.apple import asked_plan, wants_mlx
    from leadout.loader.fitting import fit
    from leadout.loader.nvidia import fit_within_pinnable
    from leadout.loader.resolve import resolve
    from leadout.loader.survey import survey

    if host_size and options.backend not in ("auto", "cuda"):
        raise OptionError("--host-memory is for a GPU; on a CPU or a Mac, --memory is the host's")
    if size and host_size:
        memory = DeviceMemory(size, size, "gpu")
    elif wants_mlx(options):
        memory = mac_memory(size) if size else mlx_memory()
    elif size and options.backend != "auto":
        memory = DeviceMemory(size, size, "gpu" if options.backend == "cuda" else "host")
    else:
        device = create_backend(options.backend, options.threads).device
        memory = device_memory(device, options.local_ranks)
        memory = replace(memory, total_bytes=size, available_bytes=size) if size else memory
    if host_size and memory.kind != "gpu":
        raise OptionError("--host-memory needs a discrete GPU, or --memory for the size of one")
    if surveyed := survey(options, memory, host_size, here=not size):
        return surveyed, _survey_lines(surveyed)
    files = resolve(options)
    asked = asked_plan(options, files, memory, host_size)
    plan = fit(asked) if size or host_size else fit_within_pinnable(asked)
    planned = report.report(plan, here=not size)
    return planned, _lines(planned, refusal.ceiling(plan))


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
    tokens, requests = report["kv_cache_tokens"], report["max_num_seqs"]
    note = f"with a cache of {tokens:,} tokens, and {requests} requests at once"
    yield _row("At most", report["peak_bytes"], note)
    yield f"\nIt fits. These settings allow up to {report['longest_context']:,} tokens."
    if command := report["quantize_command"]:
        yield f"Converting the experts slows every start. To do it once: {command}"


def _slow_tier_lines(placement: Mapping[str, Any]) -> Iterator[str]:
    yield f"\nThe other routed experts are {_SLOW_TIERS[placement['slow_tier']]}:"
    yield _row("  they need", placement["slow_bytes"])
    yield _row("  may be used", placement["slow_usable_bytes"])
    yield _row("  a token moves", placement["most_bytes_per_token"], "at worst") + "\n"


def _row(label: str, size: int, note: str = "") -> str:
    return f"{label:20}{size / 2**30:8.2f} GiB{size / 1e9:8.2f} GB  {note}".rstrip()
