"""One line of the listing."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

Kind = Literal["model", "experts", "pages", "replies"]


@dataclass(frozen=True, kw_only=True)
class Entry:
    kind: Kind
    path: Path
    files: Sequence[os.stat_result]
    used_at: float
    # The models that it is, or that it serves.
    models: Sequence[str] = ()
    # Whether a running server keeps it from being removed.
    locked: bool = False
    # Gives the bytes that it freed, or raises `OSError`. `None` where the files are not ours.
    remove: Callable[[], int] | None = None
    # What removes files that are not ours.
    command: str | None = None

    @property
    def last_used(self) -> datetime:
        return datetime.fromtimestamp(int(self.used_at), UTC)


def total_bytes(entries: Iterable[Entry]) -> int:
    """A file that several names lead to counts once."""
    sizes = {(file.st_dev, file.st_ino): file.st_size for each in entries for file in each.files}
    return sum(sizes.values())
