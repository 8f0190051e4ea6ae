"""The store, and the part of it that one API key and salt can see."""

import hashlib
import json
import math
import sqlite3
import threading
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from leadout.config.replies import REPLY_MEMORY_BYTES, store_path
from leadout.server.intake import OutgrownError
from leadout.server.keys import ANYONE
from leadout.server.settings import ServerSettings
from leadout.server.store.database import DISPUTED, Database, Row
from leadout.server.store.file import DatabaseFile

_KEY_BYTES = 16


@dataclass(frozen=True)
class Record:
    """As a `Row`, with names for keys and with JSON values. Its name is among its entries."""

    name: str
    entries: Mapping[str, Any]
    # Each leads to a name. `None` puts it in dispute.
    marks: Mapping[str, str | None] = field(default_factory=dict)
    base: str | None = None


class Store:
    """Any thread may use it, but not the event loop's. What the disk refuses stays in memory."""

    def __init__(self, settings: ServerSettings) -> None:
        owners = {_owner(key.secret.encode()) for key in settings.keys or [ANYONE]}
        limit = settings.reply_store_limit
        self.is_on = limit > 0
        self._lock = threading.Lock()
        in_memory = min(limit, REPLY_MEMORY_BYTES)
        connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._memory = Database(connection, in_memory, owners)
        self._file = None
        if self.is_on and settings.kv_cache_dir is not None:
            self._file = DatabaseFile(store_path(settings.kv_cache_dir), limit, owners)

    def close(self) -> None:
        with self._lock:
            self._memory.close()
            if self._file:
                self._file.close()

    def read(self, key: bytes) -> set[bytes]:
        """The values in memory and on disk, which differ only if they were written apart."""
        with self._lock:
            values = [self._memory.read(key)]
            if self._file:
                values.append(self._file.attempt(lambda database: database.read(key)))
        return {value for value in values if value is not None}

    def write(self, owner: bytes, rows: Sequence[Row], used: Collection[bytes]) -> bool:
        with self._lock:
            if self._file and self._file.attempt(lambda each: each.write(owner, rows, used)):
                return True
            return self._memory.write(owner, rows, used)

    def remove(self, key: bytes) -> None:
        with self._lock:
            self._memory.remove(key)
            if self._file:
                self._file.attempt(lambda database: database.remove(key))


class Shelf:
    """One request's view. A name leads to another key for each API key and salt."""

    def __init__(self, store: Store, key: bytes, salt: bytes, allowance: float = math.inf) -> None:
        """`salt` stands for the key too. Reading over `allowance` bytes raises `OutgrownError`."""
        self.bytes_read = 0
        self.allowance = allowance
        self._store = store
        self._owner = _owner(key)
        self._salt = salt
        self._used: set[bytes] = set()

    @property
    def is_on(self) -> bool:
        return self._store.is_on

    def read(self, name: str) -> Any:
        """An entry's value, or `None`."""
        if not (values := self._values(name)):
            return None
        text = zlib.decompress(min(values))
        self.bytes_read += len(text)
        if self.bytes_read > self.allowance:
            raise OutgrownError
        return json.loads(text)

    def follow(self, mark: str) -> str | None:
        """The name that a mark leads to, unless that is in dispute."""
        values = self._values(mark)
        return values.pop().decode() if len(values) == 1 and DISPUTED not in values else None

    def write(self, records: Sequence[Record]) -> bool:
        """Whether all were kept, or else none. What has been read counts as used now."""
        rows = [
            Row(
                self._key(record.name),
                {self._key(name): _packed(value) for name, value in record.entries.items()},
                {self._key(k): v.encode() if v else DISPUTED for k, v in record.marks.items()},
                self._key(record.base) if record.base else None,
            )
            for record in records
        ]
        is_kept = self._store.write(self._owner, rows, self._used)
        self._used.update(row.key for row in rows)
        return is_kept

    def remove(self, name: str) -> None:
        self._store.remove(self._key(name))

    def _key(self, name: str) -> bytes:
        return hashlib.blake2b(name.encode(), key=self._salt, digest_size=_KEY_BYTES).digest()

    def _values(self, name: str) -> set[bytes]:
        if values := self._store.read(key := self._key(name)):
            self._used.add(key)
        return values


def _packed(value: object) -> bytes:
    return zlib.compress(json.dumps(value, ensure_ascii=False).encode())


def _owner(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()[:_KEY_BYTES]
