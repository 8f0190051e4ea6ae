"""The folder that a checkpoint is written to.

A file gets its name only once it is whole and on the disk, so whatever is there after a kill or a
power cut can be kept. The record of what is being made comes first, and `config.json` last: no
engine loads the folder before it is complete. The folder itself is never renamed, as it may be a
mount point.
"""

import errno
import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leadout.checkpoints.files import read_json
from leadout.checkpoints.room import Download, bytes_beside, bytes_left
from leadout.errors import LeadoutError, OptionError
from leadout.tools.convert.shards import Chunks

RECORD = "leadout_provenance.json"
RECORD_VERSION = 1

_PARTIAL = ".leadout-partial"
# What an empty folder may hold.
_LITTER = frozenset({_PARTIAL, "lost+found", ".DS_Store"})
_SPARE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class File:
    name: str
    nbytes: int
    chunks: Callable[[], Chunks]

    @classmethod
    def of_json(cls, name: str, value: object) -> "File":
        text = (json.dumps(value, indent=2) + "\n").encode()
        return cls(name, len(text), lambda: [(0, text)])


class Destination:
    def __init__(self, folder: Path, inputs: Sequence[Path]) -> None:
        """Refuses what it can without a plan, and writes nothing."""
        self.folder = folder
        for kept in filter(Path.exists, inputs):  # a GGUF file may still be on the Hub
            if any(above.exists() and above.samefile(kept) for above in _ancestry(folder)):
                raise OptionError(
                    f"{folder} is, or is inside, the input {kept}, which is never changed; "
                    "give a new folder beside it"
                )
        if not (nearest := self._nearest()).is_dir():
            raise OptionError(f"{nearest} is not a folder")
        if (names := self._names()) and RECORD not in names:
            raise OptionError(f"{folder} is not empty (it holds {min(names)}); give a new folder")

    def pending(
        self, record: Mapping[str, Any], files: Sequence[File], downloads: Sequence[Download] = ()
    ) -> list[File]:
        """The files that are still to be written, once they have room beside `downloads`."""
        if self._names() - {RECORD}:
            self._check_same_work(record)
        pending = [file for file in files if self._size(file.name) != file.nbytes]
        needed = sum(file.nbytes for file in pending)
        free = max(bytes_left(self.folder, downloads) + (self._size(_PARTIAL) or 0), 0)
        if pending and free < needed + _SPARE_BYTES:
            after = " after the download" if bytes_beside(self.folder, downloads) else ""
            raise LeadoutError(
                f"{self.folder} needs {(needed + _SPARE_BYTES) / 1e9:.2f} GB, and its disk has "
                f"{free / 1e9:.2f} GB free{after}; make room, or give a folder on another disk"
            )
        return pending

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder, and keep a second run out of it. A kill releases the lock."""
        with self._reporting():
            self.folder.mkdir(parents=True, exist_ok=True)
            handle = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LeadoutError(f"another run is writing to {self.folder}") from None
            except OSError:  # some network file systems cannot lock a folder
                pass
            yield
        finally:
            os.close(handle)

    def write(self, file: File, on_write: Callable[[int], None] = lambda _: None) -> None:
        partial = self.folder / _PARTIAL
        try:
            with self._reporting():
                partial.unlink(missing_ok=True)
                with partial.open("xb") as output:
                    for offset, chunk in file.chunks():
                        output.seek(offset)
                        on_write(output.write(chunk))
                    output.flush()
                    os.fsync(output.fileno())
                (self.folder / file.name).parent.mkdir(exist_ok=True)
                partial.replace(self.folder / file.name)
        finally:
            with suppress(OSError):
                partial.unlink()

    def _check_same_work(self, record: Mapping[str, Any]) -> None:
        earlier = read_json(self.folder / RECORD)
        if earlier.get("version") != RECORD_VERSION:
            problem = "was written by another version of Leadout"
        elif earlier.get("source") != record["source"]:
            problem = "was made from another source, or the source has changed since"
        elif earlier.get("recipe") != record["recipe"]:
            problem = f"was made with other settings, {json.dumps(earlier.get('recipe'))}"
        else:
            return
        raise OptionError(f"{self.folder} {problem}; delete it, or give a new folder")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            remedy = "; make room and run the same command, which resumes" if full else ""
            raise LeadoutError(f"cannot write to {self.folder}: {error.strerror}{remedy}") from None

    def _nearest(self) -> Path:
        return next(path for path in _ancestry(self.folder) if path.exists())

    def _names(self) -> set[str]:
        names = {path.name for path in self.folder.iterdir()} if self.folder.is_dir() else set()
        return names - _LITTER

    def _size(self, name: str) -> int | None:
        path = self.folder / name
        return path.stat().st_size if path.is_file() else None


def _ancestry(path: Path) -> list[Path]:
    real = Path(os.path.realpath(path))
    return [real, *real.parents]
