"""`leadout doctor`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from leadout.cli.flags import table, values
from leadout.cli.flags.parser import Flag, Parser
from leadout.cli.flags.settings import resolve
from leadout.cli.terminal import load_with_progress
from leadout.errors import OptionError
from leadout.tools.bench.text import printable

SUMMARY = "Find the faults of a checkpoint and its drafter, for any engine; or check a GPU."

_MODEL = Flag("MODEL", values.location, "a folder, a Hub id or a GGUF file", "optional")
_CHECKS = (
    Flag("--hf-repo -hf -hfr", help="REPOSITORY:QUANT, in place of MODEL"),
    table.HF_FILE,
    Flag("--revision", help="the model's branch, tag or commit on the Hub"),
    Flag(
        "--drafter -md -hfd",
        values.location,
        "likewise a folder, a Hub id or a GGUF file; by default the model's own",
        into="speculative_config.model",
    ),
    Flag("--drafter-revision", help="the drafter's", into="speculative_config.revision"),
    Flag("--probe", values.boolean, "load both, and measure acceptance at several context lengths"),
    Flag("--json", values.boolean, "print the findings as JSON"),
    Flag("--gpu", values.boolean, "in place of a model: check the GPU's kernels, and time them"),
)
_PROBE = (
    Flag("--max-model-len", values.context_length, "the longest context; about 8,192 by default"),
    table.BACKEND,
    table.KV_CACHE_DTYPE,
    Flag("--gpu-memory-utilization", values.number, "as for serve"),
)


def parser() -> Parser:
    return Parser("leadout doctor", SUMMARY, {"checks": _CHECKS, "with --probe": _PROBE}, [_MODEL])


def run(words: Sequence[str]) -> int:
    arguments = parser().parse(words)
    given = arguments.settings()
    if given.pop("gpu", False):
        if given.keys() - {"json"}:
            raise OptionError("--gpu takes no model, and no other flag than --json")
        return _check_gpu(as_json=bool(given.get("json")))
    if repository := given.get("hf_repo"):
        if given.setdefault("model", repository) != repository:
            raise OptionError("give either MODEL or --hf-repo")
        arguments.assignments.append((("model",), repository))
    if "model" not in given:
        raise OptionError("MODEL is missing; usage: leadout doctor MODEL [options], or --gpu")
    for flag in _PROBE:
        if flag.path[0] in given and not given.get("probe"):
            raise OptionError(f"{flag.name} needs --probe")
    launch = resolve(arguments)
    launch.announce()
    # Imported late: it brings in torch, which --help should not wait for.
    from leadout.tools.doctor.examination import examine

    report = examine(launch.engine, load_with_progress if given.get("probe") else None).describe()
    print(json.dumps(report, indent=2) if given.get("json") else "\n".join(_lines(report)))
    return 0 if report["ok"] else 1


def _check_gpu(*, as_json: bool) -> int:
    from leadout.tools.doctor.card.examination import examine_gpu

    report = examine_gpu()
    print(json.dumps(report, indent=2) if as_json else "\n".join(_gpu_lines(report)))
    return 0 if report["ok"] else 1


def _gpu_lines(report: Mapping[str, Any]) -> Iterator[str]:
    memory = "unified" if report["unified_memory"] else "its own"
    yield f"GPU: {report['card']}, {report['memory_bytes'] / 2**30:.0f} GiB of {memory} memory"
    if working_set := report["working_set_bytes"]:
        yield f"Metal's working set: {working_set / 2**30:.0f} GiB (`sysctl iogpu.wired_limit_mb`)"
    yield f"Software: {', '.join(f'{name} {value}' for name, value in report['software'].items())}"
    if report["timings"]:
        yield (
            f"Measured: {report['bytes_per_second'] / 1e9:,.0f} GB/s, and "
            f"{report['operations_per_second'] / 1e12:,.0f} TFLOP/s in BF16\n"
        )
        title = f"{report['layers']} random layers, {report['experts']} experts each"
        yield f"{title:36}{'ms':>9}{'floor, ms':>11}{'of the peak':>13}"
    for each in report["timings"]:
        ours, floor = 1e3 * each["seconds"], 1e3 * each["floor_seconds"]
        yield f"{each['step']:36}{ours:9.3f}{floor:11.3f}{floor / ours:13.0%}"
    yield ""
    for name in report["not_bit_equal"]:
        yield f"WARNING: {name} rounds differently for few rows and for many."
    yield "The self-check passed." if report["ok"] else f"FAULT: {printable(report['fault'])}."


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    """Findings quote the checkpoint's own text, which must not steer the terminal."""
    for subject in ("model", "drafter"):
        if source := report[subject]:
            commit = f" at commit {source['commit']}" if source["commit"] else ""
            yield f"{subject.capitalize()}: {printable(source['name'])}{commit}"
    if report["probe"]:
        yield "\nContext  Rounds  First token  All drafted tokens"
        for row in report["probe"]:
            yield (
                f"{row['context_tokens']:7,}{row['rounds']:8}"
                f"{row['first_token_acceptance']:13.0%}{row['acceptance']:20.0%}"
            )
    for found in report["findings"]:
        title = f"{found['severity'].upper()} in the {found['subject']} [{found['code']}]"
        yield f"\n{title}: {printable(found['problem'])}."
        yield f"  Remedy: {printable(found['remedy'])}."
    if report["notes"]:
        yield ""
    for note in report["notes"]:
        yield f"Note on the {note['subject']}: {printable(note['text'])}"
    severities = [found["severity"] for found in report["findings"]]
    counts = (f"{severities.count(kind)} {kind}(s)" for kind in ("fault", "warning"))
    yield f"\n{', '.join(counts)}." if severities else "\nNothing is wrong."
