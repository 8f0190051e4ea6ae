"""The folder with the copies of experts: which checkpoint uses which, and which are stale.

A checkpoint's path has one small *link*, which names a copy. Several may name the same one. A
server holds a shared lock on its copy, and only the holder of the folder's lock adds or removes.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from leadout.backends.cpu.expert_file import is_of_version_1
from leadout.checkpoints.staging import remove_abandoned
from leadout.user_cache import user_cache

log = logging.getLogger(__name__)

STALE_SECONDS = 30 * 24 * 3600

_STEM = "leadout-[0-9a-f]{32}"
_COPY = rf"{_STEM}\.experts"
_LINK = rf"{_STEM}\.link"
_PARTIAL = rf"{_STEM}\.\w+\.partial"
_COPY_OF_VERSION_1 = r"[\w.-]*-[0-9a-f]{12}\.experts"


class Link(NamedTuple):
    checkpoint: str
    # Of the files, the precision and the code that the copy was last found to agree with.
    identity: str
    copy: str
    experts: int


class CopyFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def copies(self) -> list[Path]:
        return self._files(_COPY)

    def all_copies(self) -> list[Path]:
        """With those that no start can use."""
        return [*self.copies(), *self._of_version_1(), *self._files(_PARTIAL)]

    def links_to(self, copy: Path) -> dict[Path, Link]:
        links = {path: _read_link(path) for path in self._files(_LINK)}
        return {path: link for path, link in links.items() if link and link.copy == copy.name}

    @contextmanager
    def locked(self, *, wait: bool) -> Iterator[bool]:
        """Whether no other start holds the lock."""
        self._path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            is_free = True
            with suppress(OSError):  # where nothing can be locked, no copy is removed either
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if is_free := wait:
                        log.info("Waiting for another start, which is writing to %s", self._path)
                        fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield is_free
        finally:
            os.close(descriptor)

    def _of_version_1(self) -> list[Path]:
        copies = []
        for path in self._files(_COPY_OF_VERSION_1):
            with suppress(OSError), path.open("rb") as file:
                copies += [path] if is_of_version_1(file) else []
        return copies

    def _files(self, pattern: str) -> list[Path]:
        named = (path for path in self._path.glob("*") if re.fullmatch(pattern, path.name))
        return sorted(path for path in named if path.is_file() and not path.is_symlink())


class ExpertFolder(CopyFolder):
    """As one checkpoint sees it."""

    def __init__(self, path: Path, checkpoint: Path) -> None:
        super().__init__(path)
        self._checkpoint = os.path.realpath(checkpoint)
        tag = hashlib.sha256(os.fsencode(self._checkpoint)).hexdigest()[:32]
        self._link = path / f"leadout-{tag}.link"

    def new_copy(self) -> Path:
        """No name is used twice, so a link never leads to other contents than it did."""
        return self._path / f"leadout-{uuid.uuid4().hex}.experts"

    def linked_copy(self, identity: str) -> Path | None:
        """Asking for it counts as a use."""
        if not (link := _read_link(self._link)) or link.identity != identity:
            return None
        with suppress(OSError):
            os.utime(self._link)
        return self._path / link.copy

    def link(self, identity: str, copy: Path, experts: int) -> None:
        self._link.write_text(json.dumps(Link(self._checkpoint, identity, copy.name, experts)))

    def unlink(self) -> None:
        self._link.unlink(missing_ok=True)

    def spare_bytes(self, experts: int, *, may_share: bool) -> int:
        """What a start has besides the free space: stale copies, and one that it may take over."""
        links = self._live_links()
        likely = {
            link.copy
            for path, link in links.items()
            if link.experts == experts and (may_share or path == self._link)
        }
        freed = sum(_size(path) for path in self._unlinked(links) if is_idle(path))
        return freed + max((_size(self._path / name) for name in likely), default=0)

    def remove_stale(self) -> None:
        links = self._live_links()
        for path in self._unlinked(links):
            remove_if_idle(path)
        for path in set(self._files(_LINK)) - links.keys():
            with suppress(OSError):
                path.unlink()
        for path in self._files(_PARTIAL):
            remove_abandoned(path.with_suffix("").with_suffix(".experts"))

    def _live_links(self) -> dict[Path, Link]:
        links = {}
        for path in self._files(_LINK):
            with suppress(OSError):
                is_recent = time.time() - path.stat().st_mtime < STALE_SECONDS
                if is_recent and (link := _read_link(path)) and _may_exist(link.checkpoint):
                    links[path] = link
        return links

    def _unlinked(self, links: dict[Path, Link]) -> list[Path]:
        named = {link.copy for link in links.values()}
        return [path for path in self.copies() if path.name not in named] + self._of_version_1()


def copies_folder() -> Path:
    return user_cache("leadout-experts")


def hold(file: BinaryIO) -> None:
    """Until its last descriptor is closed, the copy is not removed."""
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH)


def remove_if_idle(copy: Path) -> None:
    if is_idle(copy):
        with suppress(OSError):
            copy.unlink()
            log.info("Removed %s, a stale copy of routed experts", copy)


def is_idle(copy: Path) -> bool:
    try:
        with copy.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _size(copy: Path) -> int:
    with suppress(OSError):
        return copy.stat().st_size
    return 0


def _may_exist(checkpoint: str) -> bool:
    """A folder that this process may not enter proves nothing."""
    try:
        return Path(checkpoint).exists()
    except PermissionError:
        return True


def _read_link(path: Path) -> Link | None:
    with suppress(OSError, ValueError, TypeError):
        link = Link(*json.loads(path.read_bytes()))
        if isinstance(link.checkpoint, str) and re.fullmatch(_COPY, link.copy):
            return link
    return None
