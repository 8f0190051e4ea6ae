"""Output files: whole at every moment, and never written over another."""

import itertools
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from leadout.errors import LeadoutError, OptionError

SUBMISSION_SUFFIX = ".localmaxxing.json"


def claim(path: Path | None, kind: str, companions: Sequence[str] = ()) -> Path:
    """Creates an empty result file. `companions` are the suffixes of files to come beside it."""
    stem = f"leadout-{kind}-{datetime.now():%Y%m%d-%H%M%S}"
    numbered = (Path(f"{stem}-{n}.json" if n > 1 else f"{stem}.json") for n in itertools.count(1))
    for candidate in [path] if path else numbered:
        try:
            for taken in (candidate, *map(candidate.with_suffix, companions)):
                if os.path.lexists(taken):
                    raise FileExistsError(None, None, taken)
            candidate.parent.mkdir(parents=True, exist_ok=True)
            candidate.touch(exist_ok=False)
        except FileExistsError as error:
            obstacle = error.filename
        except OSError as error:
            raise OptionError(
                f"cannot write {candidate}: {error.strerror}; choose another file with --output"
            ) from None
        else:
            return candidate
    raise OptionError(f"{obstacle} exists; remove it, or choose another file with --output")


def write(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name[:200]}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            # A benchmark is what freezes a host that is short of memory.
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise LeadoutError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def as_json(value: Any) -> str:
    """ASCII, so that no control character of a reply reaches a terminal."""
    return json.dumps(value, indent=2, allow_nan=False) + "\n"
