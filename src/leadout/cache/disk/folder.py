"""A folder with one file for each page, which any number of servers may share.

A file is a page's bytes, zeros up to a whole block, and a trailer: the format's name and version,
and an XXH3-128 checksum of the file's key and all before it. A file of another version is a miss.
It is written under another name and renamed. Nothing is flushed, since what a power cut leaves
fails its checksum.

Writers take turns under a lock on the file `usage`, which holds an upper bound of the folder's
size. When that would pass the limit, the files are counted and the least recently used removed.

A spare page only fills room that no other needs. Its file is dated ten years back until it is used.
"""

import errno
import fcntl
import os
import re
import shutil
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from leadout.errors import OptionError

VERSION = 1
# Direct reads and writes need their lengths and addresses to be multiples of this.
BLOCK_BYTES = 4096
PAGE_FILE = re.compile(r"[0-9a-f]{32}")

_TRAILER = struct.Struct("<12sI16s")
_MAGIC = b"leadout page"
_USAGE = struct.Struct("<QQ")  # the bytes, and their complement
_MOST_DEFAULT_BYTES = 100 * 2**30
# Counting the files is slow, so each time room is made for many more.
_SHARE_KEPT = 0.9
_LOCK_SECONDS = 5
_SPARE_MILLISECONDS = 10 * 365 * 86_400_000
# The page cache would only take memory from the model, and add a copy.
_DIRECT = getattr(os, "O_DIRECT", 0)


def record_bytes(page_bytes: int) -> int:
    return -(-(page_bytes + _TRAILER.size) // BLOCK_BYTES) * BLOCK_BYTES


def pages_path(kv_cache_dir: Path) -> Path:
    return kv_cache_dir / "leadout-pages"


def is_page(descriptor: int) -> bool:
    """Of any version."""
    start = max(os.fstat(descriptor).st_size - _TRAILER.size, 0)
    return os.pread(descriptor, len(_MAGIC), start) == _MAGIC


class PageFolder:
    """Any thread may read. One at a time may call the other methods, which raise `OSError`."""

    def __init__(self, parent: Path, limit_bytes: int | None) -> None:
        self.path = pages_path(parent)
        try:
            parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            # Whoever can write a page can make the model say anything.
            if self.path.stat().st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, "it belongs to another user")
            self.path.chmod(0o700)
            self.held_bytes = sum(size for _, size, _ in self._files())
            room = shutil.disk_usage(self.path).free + self.held_bytes
            os.close(os.open(self.path / "usage", os.O_RDWR | os.O_CREAT, 0o600))
        except OSError as error:
            raise OptionError(f"--kv-cache-dir: cannot use {self.path}: {error.strerror}") from None
        self.limit_bytes = limit_bytes or min(room // 2, _MOST_DEFAULT_BYTES)

    def has(self, key: str) -> bool:
        return os.access(self._file(key), os.R_OK)

    def read(self, key: str, record: memoryview) -> bool:
        """Whether `record` now holds that page, whole. A damaged file is removed."""
        try:
            with _opened(self._file(key), os.O_RDONLY | os.O_NONBLOCK) as descriptor:
                count = _directly(descriptor, lambda: os.readv(descriptor, [record]))
            if count == len(record) and record[-_TRAILER.size :] == _trailer(key, record):
                return True
            self._remove(key)
        except OSError:
            pass
        return False

    def write(
        self, key: str, record: memoryview, page_bytes: int, age: int, *, is_spare: bool = False
    ) -> None:
        """`record` begins with the page. Of pages used together, a greater `age` leaves sooner."""
        if self.has(key) if is_spare else self.touch(key, age):
            return
        record[page_bytes:] = bytes(len(record) - page_bytes)
        record[-_TRAILER.size :] = _trailer(key, record)
        self.path.mkdir(0o700, parents=True, exist_ok=True)  # its owner may have cleared it
        with self._locked() as usage:
            if not self._make_room(usage, len(record), is_spare=is_spare):
                return
            # The lock makes it this writer's. One that is there was left by a writer that died.
            (partial := self.path / "partial").unlink(missing_ok=True)
            try:
                with _opened(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                    if _directly(descriptor, lambda: os.write(descriptor, record)) < len(record):
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                partial.replace(self._file(key))
            finally:
                partial.unlink(missing_ok=True)
        self.touch(key, age + (_SPARE_MILLISECONDS if is_spare else 0))

    def touch(self, key: str, age: int) -> bool:
        """Whether it is there."""
        stamp = time.time_ns() - age * 10**6
        try:
            os.utime(self._file(key), ns=(stamp, stamp))
        except FileNotFoundError:
            return False
        return True

    def trim(self) -> None:
        """Keep to the limit, which may be lower than the last server's."""
        with self._locked() as usage:
            os.ftruncate(usage, 0)
            self._make_room(usage, 0)

    def _file(self, key: str) -> str:
        """A long prompt asks for thousands, and a `Path` costs more than the system call."""
        return f"{self.path}/{key}"

    def _remove(self, key: str) -> None:
        Path(self._file(key)).unlink(missing_ok=True)

    def _files(self) -> Iterator[tuple[int, int, str]]:
        with os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if PAGE_FILE.fullmatch(entry.name) and entry.is_file():
                        yield (status := entry.stat()).st_mtime_ns, status.st_size, entry.name

    def _make_room(self, usage: int, size: int, *, is_spare: bool = False) -> bool:
        """The room is counted as taken first, so a writer that dies leaves the bound too high."""
        limit = self.limit_bytes - BLOCK_BYTES  # for `usage` itself
        if size > limit:
            return False
        held, check = _USAGE.unpack(os.pread(usage, _USAGE.size, 0).ljust(_USAGE.size, b"\0"))
        if held + check != 2**64 - 1 or held + size > limit:
            if is_spare:
                return False
            (self.path / "partial").unlink(missing_ok=True)
            files = sorted(self._files(), reverse=True)
            held = sum(each for _, each, _ in files)
            spare_before = time.time_ns() - _SPARE_MILLISECONDS * 10**6
            if sum(each for stamp, each, _ in files if stamp > spare_before) + size <= limit:
                files = [file for file in files if file[0] <= spare_before]
            while files and held + size > _SHARE_KEPT * limit:
                _, removed, key = files.pop()
                self._remove(key)
                held -= removed
        os.pwrite(usage, _USAGE.pack(held + size, 2**64 - 1 - held - size), 0)
        return True

    @contextmanager
    def _locked(self) -> Iterator[int]:
        descriptor = os.open(self.path / "usage", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            # A server that was stopped with the lock in hand must not keep this one from exiting.
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise TimeoutError(errno.ETIMEDOUT, "another server holds its lock")
                time.sleep(0.001)
            yield descriptor
        finally:
            os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _trailer(key: str, record: memoryview) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())
    checksum.update(record[: -_TRAILER.size])
    return _TRAILER.pack(_MAGIC, VERSION, checksum.digest())


@contextmanager
def _opened(path: str | Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _directly(descriptor: int, transfer: Callable[[], int]) -> int:
    """Some file systems refuse direct access, and some drivers refuse it to pinned memory."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _DIRECT)
        return transfer()
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT):
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return transfer()
