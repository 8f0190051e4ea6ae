"""The folders that have been a `--kv-cache-dir`, so that `leadout cache` finds them again.

Each has one small file that holds its path, under that path's hash. So starts need no lock, and a
file that is half written names nothing.
"""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from leadout.user_cache import user_cache

_FOLDER = "leadout-folders"
# A folder that is missing may be on a disk that is not mounted today.
_MISSING_SECONDS = 365 * 24 * 3600


def remember(folder: Path) -> None:
    """A start goes on without it. A user without a home is a `RuntimeError`."""
    with suppress(OSError, RuntimeError):
        folder = folder.resolve()
        user_cache(_FOLDER).mkdir(0o700, parents=True, exist_ok=True)
        _entry(folder).write_bytes(os.fsencode(folder))
        for other in remembered():
            age = time.time() - _entry(other).stat().st_mtime
            if age > _MISSING_SECONDS and not other.exists():
                _entry(other).unlink()


def remembered() -> list[Path]:
    folders = []
    for entry in user_cache(_FOLDER).glob("*"):
        with suppress(OSError):
            if _entry(folder := Path(os.fsdecode(entry.read_bytes()))) == entry:
                folders.append(folder)
    return sorted(folders)


def _entry(folder: Path) -> Path:
    return user_cache(_FOLDER) / hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
