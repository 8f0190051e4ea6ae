"""The files that Leadout wrote itself, and their removal.

Files go one by one, by the names that Leadout gives them. No folder is removed as a whole, and no
symbolic link is followed.
"""

import errno
import fcntl
import logging
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from leadout.backends.cpu.expert_folder import CopyFolder, copies_folder, is_idle
from leadout.cache.disk.folder import PAGE_FILE, is_page, pages_path
from leadout.checkpoints.hub_cache import snapshot_at
from leadout.config.replies import damaged_folder, store_path
from leadout.tools.disk.entry import Entry

log = logging.getLogger(__name__)

_IN_USE = "a running server uses it"


def own_entries(kv_cache_dirs: Iterable[Path]) -> Iterator[Entry]:
    yield from _survey(copies_folder(), _experts)
    for parent in kv_cache_dirs:
        yield from _survey(pages_path(parent), _pages)
        database = store_path(str(parent))
        for folder in (database.parent, damaged_folder(database)):
            yield from _survey(folder, partial(_replies, database.name))


def _survey(folder: Path, find: Callable[[Path], Iterator[Entry]]) -> Iterator[Entry]:
    try:
        if folder.is_symlink():
            log.warning("%s is left out: it is a symbolic link, to %s", folder, folder.readlink())
        elif folder.exists():
            yield from find(folder)
    except OSError as error:
        log.warning("%s is left out: %s", folder, error.strerror)


def _experts(path: Path) -> Iterator[Entry]:
    folder = CopyFolder(path)
    for copy in folder.all_copies():
        with suppress(FileNotFoundError):
            links = folder.links_to(copy)
            yield Entry(
                kind="experts",
                path=copy,
                files=[copy.lstat()],
                used_at=max(each.lstat().st_mtime for each in (copy, *links)),
                models=sorted(_model_name(link.checkpoint) for link in links.values()),
                locked=not is_idle(copy),
                remove=partial(_remove_copy, folder, copy),
            )


def _model_name(checkpoint: str) -> str:
    snapshot = snapshot_at(Path(checkpoint))
    return f"{snapshot.repository}@{snapshot.commit[:8]}" if snapshot else checkpoint


def _remove_copy(folder: CopyFolder, copy: Path) -> int:
    with folder.locked(wait=False) as is_alone:
        if not is_alone:
            raise OSError(errno.EBUSY, "a server that is starting uses its folder")
        if not is_idle(copy):
            raise OSError(errno.EBUSY, _IN_USE)
        size = copy.lstat().st_size
        for path in (copy, *folder.links_to(copy)):
            path.unlink()
    return size


def _pages(path: Path) -> Iterator[Entry]:
    with _opened(path, os.O_DIRECTORY) as folder:
        files = list(_files(folder, PAGE_FILE).values())
    if files:
        used_at = max(file.st_mtime for file in files)
        remove = partial(_remove_pages, path)
        yield Entry(kind="pages", path=path, files=files, used_at=used_at, remove=remove)


def _remove_pages(path: Path) -> int:
    """To a running server a missing page is a miss. Its lock and the page it is writing stay."""
    freed = 0
    with _opened(path, os.O_DIRECTORY) as folder:
        for name, status in _files(folder, PAGE_FILE).items():
            with suppress(FileNotFoundError), _opened(name, os.O_RDONLY, folder) as file:
                if is_page(file):
                    os.unlink(name, dir_fd=folder)
                    freed += status.st_size
    return freed


def _replies(database: str, path: Path) -> Iterator[Entry]:
    with _opened(path, os.O_DIRECTORY) as folder:
        if not (files := list(_database_files(folder, database).values())):
            return
        with _excluding_servers(folder, database) as is_alone:
            locked = not is_alone
    yield Entry(
        kind="replies",
        path=path,
        files=files,
        used_at=max(file.st_mtime for file in files),
        locked=locked,
        remove=partial(_remove_replies, database, path),
    )


def _remove_replies(database: str, path: Path) -> int:
    with _opened(path, os.O_DIRECTORY) as folder, _excluding_servers(folder, database) as is_alone:
        if not is_alone:
            raise OSError(errno.EBUSY, _IN_USE)
        files = _database_files(folder, database)
        # The database goes last. Until then no server can start a new one, and lose its log here.
        for name in sorted(files, reverse=True):
            os.unlink(name, dir_fd=folder)
    return sum(file.st_size for file in files.values())


def _database_files(folder: int, database: str) -> dict[str, os.stat_result]:
    return _files(folder, re.compile(f"{re.escape(database)}(-wal|-shm|-journal)?"))


@contextmanager
def _excluding_servers(folder: int, database: str) -> Iterator[bool]:
    """Whether none has it open. With a write-ahead log, SQLite holds a shared lock for as long."""
    if database not in _database_files(folder, database):
        yield True
        return
    with _opened(database, os.O_RDWR, folder) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            yield False
        else:
            yield True


def _files(folder: int, names: re.Pattern[str]) -> dict[str, os.stat_result]:
    files = {}
    for name in filter(names.fullmatch, os.listdir(folder)):
        with suppress(FileNotFoundError):
            if stat.S_ISREG((status := os.lstat(name, dir_fd=folder)).st_mode):
                files[name] = status
    return files


@contextmanager
def _opened(path: str | Path, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NOFOLLOW, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
