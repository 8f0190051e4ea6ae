"""`leadout gguf repair`."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from leadout.cli.flags import values
from leadout.cli.flags.parser import Flag, Parser

if TYPE_CHECKING:
    from leadout.checkpoints.config import Config

log = logging.getLogger(__name__)

SUMMARY = "Restore the missing or wrong keys of a drafter's GGUF file."

_OPERANDS = (
    Flag("IN", values.location, "a DFlash drafter in GGUF, which is left as it is"),
    Flag("OUT", values.location, "the file to write"),
)
_FLAGS = (
    Flag(
        "--config",
        values.location,
        "the drafter's config.json, or its folder or Hub id; by default, the one beside IN",
    ),
    Flag("--json", values.boolean, "print the changes as JSON"),
)


def parser() -> Parser:
    return Parser("leadout gguf repair", SUMMARY, {"options": _FLAGS}, _OPERANDS)


def run(words: Sequence[str]) -> None:
    given = parser().parse(words).settings()
    from leadout.checkpoints.gguf.container import read_gguf
    from leadout.tools.convert.drafter_gguf.repair import repair

    file, output = read_gguf(Path(given["in"])), Path(given["out"])
    config = _given(given["config"]) if "config" in given else _beside(file.path)
    faults = repair(file, output, config)
    if config is None:
        guess = "These values are those of Laguna's drafters. " if faults else ""
        log.warning("%sWithout --config, a key that has a wrong value goes unnoticed.", guess)
    if given.get("json"):
        changes = [
            # A wrong value may be NaN, which JSON cannot hold.
            {
                "key": f.key,
                "old": json.loads(json.dumps(f.found), parse_constant=str),
                "new": f.expected,
            }
            for f in faults
        ]
        report = {"output": str(output), "config": config and config.origin, "changes": changes}
        print(json.dumps(report, indent=2))
        return
    for fault in faults:
        print(fault.mended())
    outcome = (
        f"{len(faults)} key(s) mended" if faults else "nothing to mend, so it is an exact copy"
    )
    print(f"Wrote {output}: {outcome}." + (f" The config was {config.origin}." if config else ""))


def _given(name: str) -> "Config":
    from leadout.checkpoints.config import Config
    from leadout.checkpoints.files import read_json
    from leadout.checkpoints.locate import locate

    path = Path(name)
    if path.is_dir() or (not path.exists() and path.suffix != ".json" and "/" in name):
        return locate(name).config()
    return Config(read_json(path), name)


def _beside(file: Path) -> "Config | None":
    from leadout.checkpoints.config import Config
    from leadout.models.families.dflash import is_drafter

    if not (file.parent / "config.json").is_file():
        return None
    config = Config.load(file.parent)
    return config if is_drafter(config) else None
