"""The database under `--kv-cache-dir`, which any number of servers on one machine may share."""

import errno
import logging
import os
import shutil
import sqlite3
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from leadout.config.replies import damaged_folder
from leadout.server.store.database import Database, OtherVersionError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_LOCK_SECONDS = 2
# Our statements are sound, so these come only from a file that is not as it was written.
_DAMAGE = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
)


class DatabaseFile:
    """For one thread at a time. The file is opened again if it has been removed or replaced."""

    def __init__(self, path: Path, limit_bytes: int, owners: Collection[bytes]) -> None:
        self._path = path
        self._limit_bytes = limit_bytes
        self._owners = owners
        self._database: Database | None = None
        self._inode: int | None = None
        self._warnings: set[str] = set()
        self.attempt(lambda _: None)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def attempt(self, work: Callable[[Database], Result]) -> Result | None:
        """`None` if the file cannot be used now. Each cause is logged once."""
        try:
            return work(self._opened())
        except OtherVersionError:
            self._warn("another release of Leadout wrote it")
        except OSError as error:
            self._warn(str(error.strerror))
        except UnicodeDecodeError:  # SQLite's message quotes the damage
            self._set_aside()
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE:
                self._set_aside()
            else:
                self._warn(str(error))
        return None

    def _present_inode(self) -> int | None:
        try:
            return self._path.stat().st_ino
        except FileNotFoundError:
            return None

    def _opened(self) -> Database:
        if self._database and self._inode == self._present_inode():
            return self._database
        self.close()
        folder = self._path.parent
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        # Whoever can write the file can put words into a prompt.
        if folder.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "its folder belongs to another user")
        folder.chmod(0o700)
        with ExitStack() as unless_opened:
            connection = sqlite3.connect(
                self._path, _LOCK_SECONDS, isolation_level=None, check_same_thread=False
            )
            unless_opened.callback(connection.close)
            self._path.chmod(0o600)  # SQLite gives its other files the same mode
            self._inode = self._present_inode()
            self._database = Database(connection, self._limit_bytes, self._owners)
            unless_opened.pop_all()
        return self._database

    def _set_aside(self) -> None:
        """The folder moves as one, so that no server pairs a new file with the old log."""
        self.close()
        aside = damaged_folder(self._path)
        with suppress(OSError):
            if self._inode == self._present_inode():
                shutil.rmtree(aside, ignore_errors=True)
                self._path.parent.rename(aside)
                log.warning("The stored replies were damaged, and have been moved to %s", aside)
                return
        self._warn("it is damaged")

    def _warn(self, cause: str) -> None:
        if cause not in self._warnings:
            self._warnings.add(cause)
            log.warning(
                "Cannot use %s: %s. Until that changes, new replies are kept in memory alone.",
                self._path,
                cause,
            )
