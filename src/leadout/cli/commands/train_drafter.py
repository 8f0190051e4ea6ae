"""`leadout train-drafter`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from leadout.cli.flags import table, values
from leadout.cli.flags.parser import Flag, Parser
from leadout.cli.flags.settings import resolve
from leadout.cli.terminal import loading_progress
from leadout.errors import OptionError
from leadout.tools.train.prompts import PromptFile

SUMMARY = "Train a DFlash or DFlash2 drafter on a model's own replies, or adapt one to it."

_SHAPE = ("layers", "block_size", "draft_vocab_size")


def _count(least: int, most: int) -> Callable[[str], int]:
    def read(value: str) -> int:
        if not least <= (count := values.integer(value)) <= most:
            raise ValueError(f"must be from {least} to {most}, not {value!r}")
        return count

    return read


_OPERANDS = (
    Flag("MODEL", values.location, "a Hub id, a folder or a GGUF file"),
    Flag("OUT", values.location, "a new folder; the same command resumes in it after a stop"),
)
_RUN = (
    Flag("--prompts", values.location, "JSON Lines, or text with one user message a line"),
    Flag("--minutes", values.number, "the time for the whole run"),
    Flag("--max-tokens", _count(2, 2**20), "the longest reply; 256 by default"),
    Flag(
        "--architecture",
        values.one_of(("dflash", "dflash2")),
        "dflash2 by default, or that of --from",
    ),
    Flag("--from", values.location, "a drafter to adapt: a folder or a Hub id", into="start"),
    Flag("--from-revision", help="its branch, tag or commit on the Hub", into="start_revision"),
    Flag("--json", values.boolean, "print the provenance record as JSON"),
)
_NEW = (
    Flag("--layers", _count(1, 32), "1 on a CPU and 5 on a GPU by default"),
    Flag("--block-size", _count(2, 64), "a ceiling; the block grows as far as drafts are right"),
    Flag("--draft-vocab-size", _count(32, 2**24), "tokens that it can draft"),
)
_UNUSED = ("--model", "--enable-prefix-caching")


def parser() -> Parser:
    titles = ("model", "memory and batching", "several devices")
    served = [flag for title in titles for flag in table.INFERENCE[title]]
    sections = {
        "the run": _RUN,
        "a new drafter": _NEW,
        "the model, as it will be served": [flag for flag in served if flag.name not in _UNUSED],
    }
    return Parser("leadout train-drafter", SUMMARY, sections, _OPERANDS)


def run(words: Sequence[str]) -> None:
    arguments = parser().parse(words)
    given = arguments.settings()
    if "prompts" not in given or not given.get("minutes", 0) > 0:
        raise OptionError("give --prompts FILE, and --minutes above 0")
    if "start" in given and (fixed := [name for name in _SHAPE if name in given]):
        raise OptionError(f"--{fixed[0].replace('_', '-')} is fixed by the drafter of --from")
    if "start_revision" in given and "start" not in given:
        raise OptionError("--from-revision needs --from")
    launch = resolve(arguments)
    prompts = PromptFile.read(Path(given["prompts"]))
    launch.announce()

    # Imported late: it brings in torch, which --help should not wait for.
    from leadout.tools.train.run import TrainingSettings, train_drafter
    from leadout.tools.train.verdict import verdict

    names = ("max_tokens", "architecture", "start", "start_revision", *_SHAPE)
    settings = replace(
        TrainingSettings(minutes=given["minutes"]), **{n: given[n] for n in names if n in given}
    )
    with loading_progress(Console(stderr=True)) as progress:
        record = train_drafter(launch.engine, prompts, Path(given["out"]), settings, progress)
    if given.get("json"):
        print(json.dumps(record, indent=2))
    else:
        print("\n".join(verdict(given["out"], record["results"])))
