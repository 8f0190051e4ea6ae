"""The files that a comparison reads: our results, and the leaderboard's records."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from leadout.errors import LeadoutError
from leadout.tools.bench.listing import SpeedTest
from leadout.tools.bench.results import (
    FORMAT,
    VERSION,
    AgentResult,
    LoopsResult,
    SpecResult,
    SpeedResult,
    problem,
)
from leadout.tools.bench.text import printable

MAX_FILE_BYTES = 64 * 2**20
MAX_RUNS = 500

Run = SpeedResult | SpecResult | LoopsResult | AgentResult | SpeedTest

_KINDS: dict[str, type[SpeedResult | SpecResult | LoopsResult | AgentResult]] = {
    "speed": SpeedResult,
    "spec": SpecResult,
    "loops": LoopsResult,
    "agent": AgentResult,
}


def read(path: Path) -> list[Run]:
    with reading(path) as data:
        # Given bytes, `loads` recognises a byte order mark and UTF-16.
        return _runs(json.loads(data))


@contextmanager
def reading(path: Path) -> Iterator[bytes]:
    """A JSON file's bytes. Whatever fails while they are parsed becomes one message."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES // 2**20} MiB")
        yield data
        return
    except OSError as error:
        cause = error.strerror
    except json.JSONDecodeError as error:
        cause = f"it is not JSON ({error.msg} at line {error.lineno}, column {error.colno})"
    except UnicodeDecodeError:
        cause = "it is not UTF-8 or UTF-16 text"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValidationError as error:
        cause = problem(error)
    except ValueError as error:
        cause = str(error)
    raise LeadoutError(printable(f"cannot read {path}: {cause}"))


def _runs(document: Any) -> list[Run]:
    if isinstance(document, dict) and document.get("format") == FORMAT:
        version, kind = document.get("version"), str(document.get("kind"))
        if str(version) != str(VERSION) or kind not in _KINDS:
            raise ValueError(
                f"it is a {kind} result of version {version!r}, and this Leadout reads "
                f"{', '.join(_KINDS)} results of version {VERSION}; upgrade Leadout"
            )
        return [_KINDS[kind].model_validate(document)]
    records = document.get("speedTests", [document]) if isinstance(document, dict) else document
    if not isinstance(records, list) or not all(
        isinstance(record, dict) and "tokSOut" in record for record in records
    ):
        raise ValueError(
            "it is neither a result of `leadout bench` nor a localmaxxing listing or submission"
        )
    if not 1 <= len(records) <= MAX_RUNS:
        raise ValueError(
            f"it lists {len(records)} speed tests, and 1 to {MAX_RUNS} can be compared"
        )
    runs: list[Run] = []
    for number, record in enumerate(records, 1):
        try:
            runs.append(SpeedTest.model_validate(record))
        except ValidationError as error:
            raise ValueError(f"speed test {number}: {problem(error)}") from None
    return runs
