"""A file that takes its name only once it is whole, and that a killed writer does not strand."""

import fcntl
import glob
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# The open file, and what gives it its name.
Staged = tuple[BinaryIO, Callable[[], object]]

_DESCRIPTORS = Path("/proc/self/fd")
_TAG_DIGITS = 8


@contextmanager
def staged(path: Path) -> Iterator[Staged]:
    with _unnamed(path) or _named(path) as opened:
        yield opened


def remove_abandoned(path: Path) -> None:
    """Removes the partial files of `path` whose writers have died."""
    pattern = _partial_name(glob.escape(_stem(path)), "[0-9a-f]" * _TAG_DIGITS)
    for partial in filter(Path.is_file, path.parent.glob(pattern)):
        with suppress(OSError), partial.open("r+b") as file:
            # A writer takes its lock before its first byte, so an empty file may be a live one's.
            if file.read(1):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


def _unnamed(path: Path) -> AbstractContextManager[Staged] | None:
    """Linux frees such a file however its process ends. Not every file system has them."""
    flag = getattr(os, "O_TMPFILE", None)
    if flag is None or not _DESCRIPTORS.is_dir():
        return None
    try:
        return _linking(os.open(path.parent, flag | os.O_RDWR, 0o666), path)
    except OSError:
        return None


@contextmanager
def _linking(descriptor: int, path: Path) -> Iterator[Staged]:
    def publish() -> None:
        # Only with a folder's descriptor does Python follow the link. An absolute path ignores it.
        os.link(_DESCRIPTORS / str(descriptor), path, src_dir_fd=descriptor)

    with os.fdopen(descriptor, "w+b") as file:
        yield file, publish


@contextmanager
def _named(path: Path) -> Iterator[Staged]:
    partial = path.with_name(_partial_name(_stem(path), uuid.uuid4().hex[:_TAG_DIGITS]))
    with partial.open("x+b") as file:
        try:
            with suppress(OSError):  # where nothing can be locked, nothing is removed either
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file, lambda: partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _stem(path: Path) -> str:
    """Short enough that the partial file's name is legal wherever the file's own is."""
    return path.name[:40]


def _partial_name(stem: str, tag: str) -> str:
    return f"{stem}.{tag}.partial"
