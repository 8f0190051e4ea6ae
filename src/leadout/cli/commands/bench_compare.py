"""`leadout bench compare`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from leadout.cli.flags import values
from leadout.cli.flags.parser import Flag, Parser
from leadout.errors import OptionError

log = logging.getLogger(__name__)

SUMMARY = "Set benchmark results and leaderboard listings side by side."

_FILES = Flag(
    "FILE", values.location, "a result, or a localmaxxing listing or submission", takes="many"
)
_FLAGS = (
    Flag("--markdown", values.boolean, "print Markdown, for a forum post"),
    Flag("--json", values.boolean, "print JSON"),
    Flag("--html", values.location, "also write a page with plots to this file"),
)


def parser() -> Parser:
    return Parser("leadout bench compare", SUMMARY, {"output": _FLAGS}, [_FILES])


def run(words: Sequence[str]) -> None:
    from leadout.tools.bench import files, reading
    from leadout.tools.bench.report import html, markdown, terminal
    from leadout.tools.bench.report.comparison import Comparison

    given = parser().parse(words).settings()
    if given.get("json") and given.get("markdown"):
        raise OptionError("give either --json or --markdown")
    paths = dict.fromkeys(map(Path, given["file"]))
    # `*.json` names a speed result and its submission, which are one run.
    twins = {path.parent / (path.stem + files.SUBMISSION_SUFFIX) for path in paths}
    for twin in twins.intersection(paths):
        log.info("Skipped %s, which repeats the result beside it", twin)
    runs = [(path, run) for path in paths if path not in twins for run in reading.read(path)]
    if len(runs) > reading.MAX_RUNS:
        raise OptionError(
            f"the files hold {len(runs)} runs, and {reading.MAX_RUNS} can be compared"
        )
    comparison = Comparison(runs)
    sections = comparison.sections()
    if "html" in given:
        _write_page(Path(given["html"]), html.render(sections), html.OPENING.encode())
    if given.get("json"):
        print(files.as_json(comparison.as_json()), end="")
    elif given.get("markdown"):
        sys.stdout.buffer.write(markdown.render(sections).encode())  # whatever the locale
    else:
        terminal.show(sections)


def _write_page(path: Path, page: str, opening: bytes) -> None:
    """An earlier report can be made again from its results. Any other file might be one of them."""
    from leadout.tools.bench import files

    replaces = path.exists()
    if replaces and not (path.is_file() and _start(path, len(opening)) in (opening, b"")):
        raise OptionError(f"{path} exists and is not a report; give --html another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, page)
    log.info("%s %s", "Replaced the report in" if replaces else "The report is in", path)


def _start(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)
