"""`leadout bench spec`."""

import re
from collections.abc import Sequence
from dataclasses import asdict

from leadout.cli.flags import bench as shared
from leadout.cli.flags import values
from leadout.cli.flags.parser import Flag, Parser

SUMMARY = "Measure whether speculation pays, by kind of text and depth of context."

_KINDS = ("filler", "code", "structured", "edit")
_THOUSANDS = re.compile(r"(?<![0-9])[1-9][0-9]?,[0-9]{3}(?![0-9])")


def _depths(text: str) -> list[int]:
    if grouped := _THOUSANDS.search(text):
        raise ValueError(
            f"cannot tell whether {grouped[0]} is one number or two; write it without the comma, "
            "or with a space"
        )
    return shared.listed(shared.between(0, shared.MAX_TOKENS))(text)


_FLAGS = (
    Flag("--depth", _depths, "tokens of context before the prompt (default 0 16K 32K)", "many"),
    Flag(
        "--prompts",
        shared.listed(values.choice({kind: kind for kind in _KINDS})),
        f"any of {', '.join(_KINDS)} (default: all)",
        takes="many",
    ),
    Flag("--max-tokens", shared.between(2, shared.MAX_TOKENS), "a reply's length (default 128)"),
    shared.TEMPERATURE,
    Flag(
        "--pairs",
        shared.between(0, 100),
        "requests with and without speculation for each row (default 3); 0 sends one, with it",
    ),
)


def parser() -> Parser:
    return Parser("leadout bench spec", SUMMARY, {"test": _FLAGS, **shared.SHARED}, [shared.URL])


def run(words: Sequence[str]) -> None:
    from leadout.cli.bench_run import conduct
    from leadout.tools.bench import spec
    from leadout.tools.bench.report.spec import section
    from leadout.tools.bench.results import SpecResult

    given = shared.read_flags(parser(), words)
    options = spec.SpecOptions(
        prompts=given.get("prompts", _KINDS),
        depths=sorted(given.get("depth", (0, 16384, 32768))),
        max_tokens=given.get("max_tokens", 128),
        temperature=given.get("temperature", 0.0),
        pairs=given.get("pairs", 3),
    )
    conduct(given, SpecResult, asdict(options), lambda run: spec.measure(run, options), section)
