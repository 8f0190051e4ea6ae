"""`leadout gguf export`."""

import json
from collections.abc import Sequence
from pathlib import Path

from leadout.cli.flags import values
from leadout.cli.flags.parser import Flag, Parser

SUMMARY = "Write a DFlash drafter as a GGUF file, in BF16 or Q8_0."


def _weight_type(value: str) -> str:
    if value.upper() not in ("BF16", "Q8_0"):
        raise ValueError(f"must be bf16 or q8_0, not {value!r}")
    return value.upper()


_OPERANDS = (
    Flag("DRAFTER", values.location, "a Hub id, a folder or a GGUF file"),
    Flag("OUT", values.location, "the file to write"),
)
_FLAGS = (
    Flag("--type --outtype", _weight_type, "the matrices' type: bf16 (the default) or q8_0"),
    Flag(
        "--target",
        values.location,
        "the model that it drafts for, whose tokenizer llama.cpp needs in the file",
    ),
    Flag("--revision", help="the drafter's commit, branch or tag on the Hub"),
    Flag("--json", values.boolean, "print what was written as JSON"),
)


def parser() -> Parser:
    return Parser("leadout gguf export", SUMMARY, {"options": _FLAGS}, _OPERANDS)


def run(words: Sequence[str]) -> None:
    given = parser().parse(words).settings()
    from leadout.checkpoints.locate import locate
    from leadout.tools.convert.drafter_gguf.export import export

    drafter, output = locate(given["drafter"], given.get("revision")), Path(given["out"])
    target = locate(given["target"]) if "target" in given else None
    weight_type = given.get("type", "BF16")
    count, size = len(export(drafter, output, weight_type, target)), output.stat().st_size
    if given.get("json"):
        report = {"drafter": drafter.name, "commit": drafter.commit, "output": str(output)}
        print(json.dumps(report | {"type": weight_type, "tensors": count, "bytes": size}, indent=2))
    else:
        print(f"Wrote {output} from {drafter}: {count} tensors in {weight_type}, {size:,} bytes.")
