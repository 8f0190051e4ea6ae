"""Records in SQLite, within a size and an age.

A record is a group of entries that is kept and removed as one. Each owner has an equal share of
the room and loses only its own records, the least recently used first. So nothing that an owner
finds here depends on what the others do.
"""

import sqlite3
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import xxhash

VERSION = 1
MOST_IDLE_SECONDS = 30 * 24 * 3600
# The value of a mark that records disagree on.
DISPUTED = b""

_PAGE_BYTES = 4096
# An entry's other columns and its indexes, in pages that are partly empty.
_ENTRY_BYTES = 256
_SCHEMA = (
    """CREATE TABLE records (
        key BLOB PRIMARY KEY, owner BLOB NOT NULL, used REAL NOT NULL, base BLOB
    ) WITHOUT ROWID""",
    """CREATE TABLE entries (
        key BLOB NOT NULL UNIQUE, record BLOB NOT NULL, owner BLOB NOT NULL,
        size INTEGER NOT NULL, checksum BLOB NOT NULL, value BLOB NOT NULL
    )""",
    "CREATE TABLE owners (key BLOB PRIMARY KEY, size INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE INDEX records_by_use ON records (owner, used)",
    "CREATE INDEX records_by_base ON records (base) WHERE base IS NOT NULL",
    "CREATE INDEX entries_by_record ON entries (record)",
    """CREATE TRIGGER record_removed AFTER DELETE ON records BEGIN
        DELETE FROM entries WHERE record = old.key;
    END""",
    """CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN
        INSERT INTO owners VALUES (new.owner, new.size)
        ON CONFLICT (key) DO UPDATE SET size = size + new.size;
    END""",
    """CREATE TRIGGER entry_removed AFTER DELETE ON entries BEGIN
        UPDATE owners SET size = size - old.size WHERE key = old.owner;
    END""",
    f"PRAGMA user_version = {VERSION}",
)


class OtherVersionError(Exception):
    """A later release wrote the database."""


class _NoRoomError(Exception):
    pass


@dataclass(frozen=True)
class Row:
    """A record, as it is written."""

    key: bytes
    # They replace any that are there.
    entries: Mapping[bytes, bytes]
    # Entries that become `DISPUTED` if they are there with another value.
    marks: Mapping[bytes, bytes]
    # A record that this one needs. It is removed with the last record that does.
    base: bytes | None

    @property
    def size(self) -> int:
        return sum(map(_size, (*self.entries.values(), *self.marks.values())))


class Database:
    """For one thread at a time. Its methods raise `sqlite3.Error`."""

    def __init__(
        self, connection: sqlite3.Connection, limit_bytes: int, owners: Collection[bytes]
    ) -> None:
        """`connection` must open no transactions of its own."""
        self._connection = connection
        self._run = connection.execute
        connection.text_factory = bytes  # only damage makes text of a key
        self._owners = owners
        # The rest is for the schema and for what `_size` misjudges.
        self._room = limit_bytes * 3 // 4
        self._share = self._room // len(owners)
        if self._version() not in (0, VERSION):
            raise OtherVersionError
        for setting in (
            f"page_size = {_PAGE_BYTES}",
            "auto_vacuum = FULL",
            # Together these survive a power cut, without a flush for each reply.
            "journal_mode = WAL",
            "synchronous = NORMAL",
            "journal_size_limit = 0",
            "secure_delete = ON",
            "cell_size_check = ON",
            f"max_page_count = {limit_bytes * 7 // 8 // _PAGE_BYTES}",
        ):
            self._run(f"PRAGMA {setting}")
        with self._transaction():
            for statement in () if self._version() else _SCHEMA:
                self._run(statement)
            self._expire()

    def close(self) -> None:
        self._connection.close()

    def read(self, key: bytes) -> bytes | None:
        """A damaged entry is missing."""
        found = self._run(
            """SELECT CAST(checksum AS BLOB), CAST(value AS BLOB)
            FROM entries JOIN records ON records.key = record WHERE entries.key = ? AND used > ?""",
            (key, time.time() - MOST_IDLE_SECONDS),
        ).fetchall()
        return next((v for checksum, v in found if checksum == _checksum(key, v or b"")), None)

    def write(self, owner: bytes, rows: Sequence[Row], used: Collection[bytes]) -> bool:
        """Whether there was room beside the records of the entries `used`, which all stay."""
        if (size := sum(row.size for row in rows)) > self._share:
            return False
        try:
            with self._transaction():
                self._expire()
                now = time.time()
                self._connection.executemany(
                    """UPDATE records SET used = ?
                    WHERE key = (SELECT record FROM entries WHERE key = ?)""",
                    ((now, key) for key in used),
                )
                self._make_room(owner, size, now)
                for row in rows:
                    self._insert(owner, row, now)
        except _NoRoomError:
            return False
        return True

    def remove(self, key: bytes) -> None:
        with self._transaction():
            while found := self._run("SELECT base FROM records WHERE key = ?", (key,)).fetchall():
                self._run("DELETE FROM records WHERE key = ?", (key,))
                key = found[0][0]
                if self._run("SELECT 1 FROM records WHERE base = ? LIMIT 1", (key,)).fetchall():
                    break
        # The log still holds the text.
        self._run("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _version(self) -> int:
        return int(self._run("PRAGMA user_version").fetchall()[0][0])

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._connection:
            self._run("BEGIN IMMEDIATE")
            yield

    def _insert(self, owner: bytes, row: Row, now: float) -> None:
        self._run(
            """INSERT INTO records VALUES (?, ?, ?, ?)
            ON CONFLICT (key) DO UPDATE SET used = excluded.used, base = excluded.base""",
            (row.key, owner, now, row.base),
        )
        marks = {
            key: value if self.read(key) in (None, value) else DISPUTED
            for key, value in row.marks.items()
        }
        for key, value in {**row.entries, **marks}.items():
            self._run("DELETE FROM entries WHERE key = ?", (key,))
            self._run(
                "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)",
                (key, row.key, owner, _size(value), _checksum(key, value), value),
            )

    def _sizes(self) -> dict[bytes, int]:
        return dict(self._run("SELECT key, ifnull(CAST(size AS INTEGER), 0) FROM owners"))

    def _expire(self) -> None:
        self._run(
            "DELETE FROM records WHERE owner IN (SELECT key FROM owners) AND used <= ?",
            (time.time() - MOST_IDLE_SECONDS,),
        )

    def _make_room(self, owner: bytes, size: int, now: float) -> None:
        while self._sizes().get(owner, 0) + size > self._share:
            self._evict(owner, now)
        # A server with other keys, or with fewer, has left more than these shares allow for.
        while sum((sizes := self._sizes()).values()) + size > self._room:
            excess = {key: sizes[key] - self._share * (key in self._owners) for key in sizes}
            self._evict(max(excess, key=excess.__getitem__), now)

    def _evict(self, owner: bytes, now: float) -> None:
        evicted = self._run(
            """DELETE FROM records WHERE key = (
                SELECT key FROM records WHERE owner = ? AND used != ? ORDER BY used LIMIT 1
            )""",
            (owner, now),
        )
        if not evicted.rowcount and not self._recount(owner):
            raise _NoRoomError

    def _recount(self, owner: bytes) -> bool:
        """Whether its total was wrong. Damage to that would otherwise refuse every write."""
        [(size,)] = self._run(
            """SELECT CAST(total(size) AS INTEGER) FROM records JOIN entries ON record = records.key
            WHERE records.owner = ?""",
            (owner,),
        ).fetchall()
        update = "UPDATE owners SET size = ? WHERE key = ? AND size != ?"
        return bool(self._run(update, (size, owner, size)).rowcount)


def _size(value: bytes) -> int:
    """A value may leave as much of its last page empty as it fills."""
    return len(value) + min(len(value), _PAGE_BYTES // 2) + _ENTRY_BYTES


def _checksum(key: bytes, value: bytes) -> bytes:
    return xxhash.xxh3_64_digest(key + value)
