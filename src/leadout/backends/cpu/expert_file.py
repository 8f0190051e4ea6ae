"""The format of a copy of the routed experts, which holds them in the kernels' own layout.

Each expert's gate, up and down matrix follow each other, padded to whole pages. After the last
comes an index in JSON, then its XXH3, and then its length. Both are numbers of eight bytes.
"""

import json
import os
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

_VERSION = 2
_SYNC_BYTES = 256 * 2**20
_MOST_INDEX_BYTES = 2**28


class Record(NamedTuple):
    nbytes: int
    # As the kernels compute it, of all these bytes.
    checksum: int
    # Each one's format, outputs, inputs and scale.
    matrices: list[tuple[str, int, int, float]]


class Packed(NamedTuple):
    record: Record
    data: NDArray[np.uint8]


def read_records(file: BinaryIO) -> list[Record] | None:
    """`None` if the index is damaged, or of another version."""
    try:
        start, tail = _tail(file, 8)
        text, checksum = tail[:-8], tail[-8:]
        if xxhash.xxh3_64_digest(text) != checksum:
            return None
        if (index := json.loads(text))["version"] != _VERSION:
            return None
    except (OSError, ValueError):
        return None
    records = [Record(size, sums, [*map(tuple, parts)]) for size, sums, parts in index["experts"]]
    return records if sum(record.nbytes for record in records) == start else None


def is_of_version_1(file: BinaryIO) -> bool:
    """It has no checksums, so it is only ever removed."""
    try:
        index = json.loads(_tail(file, 0)[1])
        return bool(index["version"] == 1 and index["identity"] and index["experts"])
    except (OSError, ValueError, LookupError, TypeError):
        return False


def write(file: BinaryIO, experts: Iterable[Packed]) -> list[Record]:
    records, synced = [], 0
    for record, data in experts:
        file.write(data.data)
        records.append(record)
        if file.tell() - synced >= _SYNC_BYTES:
            synced = sync(file)
    index = json.dumps({"version": _VERSION, "experts": records}).encode()
    file.write(index + xxhash.xxh3_64_digest(index) + len(index).to_bytes(8, "little"))
    sync(file)
    return records


def sync(file: BinaryIO) -> int:
    file.flush()
    os.fsync(file.fileno())
    evict(file)
    return file.tell()


def evict(file: BinaryIO) -> None:
    """All up to its position leaves the page cache, where it would crowd out the model."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, file.tell(), os.POSIX_FADV_DONTNEED)


def _tail(file: BinaryIO, checksum_bytes: int) -> tuple[int, bytes]:
    """Where the index starts, and the index with its checksum."""
    end = file.seek(-8, os.SEEK_END)
    length = min(int.from_bytes(file.read(8), "little"), _MOST_INDEX_BYTES) + checksum_bytes
    return file.seek(end - length), file.read(length)
