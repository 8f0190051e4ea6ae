"""`leadout diff`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from leadout.cli.flags import values
from leadout.cli.flags.parser import Flag, Parser
from leadout.cli.terminal import loading_progress
from leadout.config.choices import choices, in_words
from leadout.config.engine import DensePrecision, Quantization, TensorBackendName
from leadout.errors import OptionError
from leadout.tools.convert.text import DEFAULT_CONTEXT, DEFAULT_TOKENS, Text

SUMMARY = "Say how two checkpoints differ, and what that does to their predictions."

_VALUE_WIDTH = 100
# Each with its default and its choices.
_PRECISIONS = {
    "quantization": ("none", ("none", *choices(Quantization))),
    "dense_precision": ("checkpoint", choices(DensePrecision)),
    "kv_cache_dtype": ("bfloat16", ("bfloat16", "int8", "fp8")),
}
_OPERANDS = (
    Flag("A", values.location, "the reference: a folder, Hub id or GGUF file"),
    Flag("B", values.location, "the one to compare with it, which may be the same"),
)
_FILES = (
    Flag("--revision-a", help="A's branch, tag or commit on the Hub"),
    Flag("--revision-b", help="B's"),
    Flag("--headers-only", values.boolean, "compare no values, and download no weights"),
    Flag("--json", values.boolean, "print the report as JSON"),
)
_TEXT = (
    Flag("--text", values.location, "a text file, for KL, top-1 agreement and perplexity"),
    Flag("--max-tokens", values.integer, f"how much of it to use ({DEFAULT_TOKENS} by default)"),
    Flag("--max-model-len", values.integer, f"in sequences this long ({DEFAULT_CONTEXT})"),
    Flag(
        "--backend", values.one_of(choices(TensorBackendName)), in_words(choices(TensorBackendName))
    ),
    Flag("--threads -t", values.integer_or_auto, "CPU threads"),
    *(
        Flag(
            f"--{setting.replace('_', '-')}-{side}",
            values.choice({name: None if name == "none" else name for name in allowed}),
            f"for {side.upper()}, as in serve: {in_words(allowed)}; {default} by default",
        )
        for setting, (default, allowed) in _PRECISIONS.items()
        for side in "ab"
    ),
)


def parser() -> Parser:
    return Parser("leadout diff", SUMMARY, {"files": _FILES, "predictions": _TEXT}, _OPERANDS)


def run(words: Sequence[str]) -> None:
    given = parser().parse(words).settings()
    text = None
    if "text" in given:
        if given.get("headers_only"):
            raise OptionError("--text needs the weights, so it cannot go with --headers-only")
        text = Text.read(Path(given["text"]), given.get("max_tokens", DEFAULT_TOKENS))
    elif idle := [flag.name for flag in _TEXT if flag.path[0] in given]:
        raise OptionError(f"{idle[0]} needs --text")
    if (threads := given.get("threads")) is not None and threads < 1:
        raise OptionError(f"--threads must be at least 1, not {threads}")
    report = _compare(given, text)
    print(json.dumps(report, indent=2) if given.get("json") else "\n".join(_lines(report)))


def _compare(given: Mapping[str, Any], text: Text | None) -> dict[str, Any]:
    # Imported late: they bring in torch, which --help should not wait for.
    from leadout.backends.select import create_backend
    from leadout.checkpoints.locate import locate
    from leadout.tools.convert.differences import compare_settings, compare_tensors
    from leadout.tools.convert.divergence import Side, measure

    display = partial(loading_progress, Console(stderr=True))
    a, b = (locate(given[side], given.get(f"revision_{side}")) for side in "ab")
    settings, predictions = compare_settings(a, b), None
    if text:
        ours, theirs = (
            {name: given[key] for name in _PRECISIONS if (key := f"{name}_{side}") in given}
            for side in "ab"
        )
        backend = create_backend(given.get("backend", "auto"), given.get("threads"))
        context = given.get("max_model_len")
        predictions = measure(Side(a, **ours), Side(b, **theirs), text, context, backend, display)
    whole = not given.get("headers_only")
    first, second = (source.headers() if whole else source.peek_headers() for source in (a, b))
    with display("Comparing") as progress:
        tensors, same = compare_tensors(first, second, progress, values=whole)
    return {
        **{
            side: {
                "model": source.name,
                "commit": source.commit,
                "checkpoint_bytes": sum(tensor.nbytes for tensor in headers.values()),
            }
            for side, source, headers in (("a", a, first), ("b", b, second))
        },
        # Headers can show a difference, but not the lack of one.
        "identical": False if settings or tensors else whole or None,
        "values_compared": whole,
        "settings": [asdict(setting) for setting in settings],
        "tensors": [asdict(group) for group in tensors],
        "same_tensors": same,
        "text": asdict(predictions) if predictions else None,
    }


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    for side in "ab":
        found = report[side]
        commit = f" at commit {found['commit']}" if found["commit"] else ""
        size = f"{found['checkpoint_bytes'] / 1e9:.2f} GB"
        yield f"{side.upper()}: {_printable(found['model'])}{commit}, {size}"
    yield f"\nSettings: {len(report['settings'])} differ"
    for setting in report["settings"]:
        yield from _setting_lines(_printable(setting["key"]), setting["a"], setting["b"])
    same = "are the same" if report["values_compared"] else "have the same type and shape"
    changed = sum(group["count"] for group in report["tensors"])
    yield f"\nTensors: {changed:,} differ, {report['same_tensors']:,} {same}"
    yield from map(_tensor_line, report["tensors"])
    if text := report["text"]:
        yield f"\nB against A, on {text['tokens']:,} tokens"
        yield f"  KL divergence    {text['kl']:.4f} (99th percentile {text['kl_p99']:.4f})"
        yield f"  Top-1 agreement  {text['top1_agreement']:.1%}"
        yield f"  Perplexity       {text['perplexity_a']:.3f} -> {text['perplexity_b']:.3f}"


def _setting_lines(key: str, a: Any, b: Any) -> Iterator[str]:
    """Of two lists, the items that only one has say more than the beginnings of both."""
    if isinstance(a, list) and isinstance(b, list):
        ours, theirs = dict.fromkeys(map(_value, a)), dict.fromkeys(map(_value, b))
        if ours.keys() != theirs.keys() and _value(a).endswith("..."):
            yield f"  {key}"
            yield from (f"    - {item}" for item in ours if item not in theirs)
            yield from (f"    + {item}" for item in theirs if item not in ours)
            return
    yield f"  {key}: {_value(a)} -> {_value(b)}"


def _tensor_line(group: Mapping[str, Any]) -> str:
    a, b = group["a"], group["b"]
    detail = f"{a} -> {b}" if a and b and a != b else a or b
    if (distance := group["relative_difference"]) is not None:
        detail += f", by up to {distance:.2g} of its norm"
    where = f" ({group['count']:,} in layer {group['layers']})" if group["layers"] else ""
    return f"  {group['change']:8}{_printable(group['name'])}{where}: {detail}"


def _value(value: Any) -> str:
    text = "(absent)" if value is None else _printable(json.dumps(value, ensure_ascii=False))
    return text if len(text) <= _VALUE_WIDTH else f"{text[:_VALUE_WIDTH]}..."


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
