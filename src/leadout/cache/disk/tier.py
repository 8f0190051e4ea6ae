"""Moving pages between a back end and their folder, through a few buffers.

Other threads read, check and write the files. The model's thread copies between the cache and a
buffer, except that readers fill a cache in the host's memory themselves: committing fresh memory is
slower than a disk, and is faster in parallel.
"""

import hashlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from leadout.backends.page_copy import Fence, PageCopier
from leadout.backends.paging import FULL, CacheGroup
from leadout.cache.disk.folder import BLOCK_BYTES, VERSION, PageFolder, record_bytes
from leadout.cache.tier import Entry

log = logging.getLogger(__name__)

# For reading, and as many for writing. A disk reaches its rate with several requests at once.
_BUFFERS, _READERS = 8, 4
_BUFFER_BYTES = 8 * 2**20
# A recurrent model's buffers each hold a snapshot, and are as many as fit this, or else one.
_ALL_BUFFERS_BYTES = 128 * 2**20
_MOST_PAGES_IN_BUFFER = 64
_WAIT_SECONDS = 0.005
_RETRY_SECONDS = 30
# A conversation that outgrows the folder keeps its start, without which the rest is of no use.
# This is the share of its full layers. Snapshots of the windows come on top.
_LONGEST_SHARE = 0.5


_Task = futures.Future[Sequence[Entry] | None]


def buffer_bytes(page_bytes: Collection[int]) -> int:
    """All that a tier holds in the host's memory. A GPU's driver pins only powers of two."""
    return 2 * _buffer_count(size := buffer_size(page_bytes)) * size


def _buffer_count(size: int) -> int:
    return min(max(_ALL_BUFFERS_BYTES // size, 1), _BUFFERS)


def buffer_size(page_bytes: Collection[int]) -> int:
    """Of one. A GPU has one more in its own memory."""
    largest = record_bytes(max(page_bytes))
    least = max(min(_BUFFER_BYTES, _MOST_PAGES_IN_BUFFER * largest), largest + BLOCK_BYTES)
    return 1 << (least - 1).bit_length()


class _Batch(NamedTuple):
    """Pages of one group, which share a buffer."""

    group: CacheGroup
    entries: Sequence[Entry]
    pages: Sequence[int]


@dataclass
class _Read:
    batch: _Batch
    buffer: Tensor
    is_wanted: bool = True
    # Held while a reader writes to the cache, so that none does after a cancellation.
    lock: threading.Lock = field(default_factory=threading.Lock)


class DiskTier:
    """A `Tier`. `identity` stands for all that decides a page's bits besides its tokens."""

    def __init__(
        self, folder: PageFolder, copier: PageCopier, identity: bytes, local_ranks: int = 1
    ) -> None:
        self.groups = copier.page_bytes.keys()
        self._folder = folder
        self._copier = copier
        self._identity = hashlib.sha256(b"%d %b" % (VERSION, identity)).digest()
        self._size = buffer_size(copier.page_bytes.values())
        self._longest_bytes = _LONGEST_SHARE * folder.limit_bytes / local_ranks
        count = _buffer_count(self._size)
        whole = copier.allocate(2 * count, self._size)
        buffers = [each[-each.data_ptr() % BLOCK_BYTES :] for each in whole]
        self._for_reading, self._for_writing = buffers[:count], buffers[count:]
        for buffer in self._for_reading:
            buffer.numpy().fill(0)  # commits it, or the first restore would have to
        self._readers = futures.ThreadPoolExecutor(_READERS, "leadout-disk-reader")
        self._writer = futures.ThreadPoolExecutor(1, "leadout-disk-writer")
        # What to do when each of the device's copies has ended, in their order.
        self._copies = deque[tuple[Fence, Callable[[], None]]]()
        # Each gives the entries that it found missing.
        self._writes = deque[tuple[_Task, Tensor | None]]()
        # Each gives the entries that it could not read.
        self._reads: dict[_Task, _Read] = {}
        self._unread = deque[_Batch]()
        self._unreadable: set[Entry] = set()
        self._retry_at = 0.0
        self._in_background(folder.trim)

    @property
    def is_busy(self) -> bool:
        return bool(self._copies or self._writes or self._reads or self._unread)

    def has(self, entry: Entry) -> bool:
        return self._folder.has(self._key(entry))

    def save(self, pages: Sequence[tuple[Entry, int]]) -> int:
        if time.monotonic() < self._retry_at:
            return len(pages)
        taken = 0
        for batch in self._batches(pages):
            if not self._for_writing:
                break
            buffer = self._for_writing.pop()
            records = self._records(buffer, batch)
            fence = self._copier.copy_out(batch.group, batch.pages, records)
            write = partial(self._write, batch, _views(records))
            self._copies.append((fence, partial(self._in_background, write, buffer)))
            taken += len(batch.pages)
        return taken

    def refresh(self, entries: Sequence[Entry]) -> None:
        def touch() -> list[Entry]:
            kept = filter(self._is_kept, entries)
            return [each for each in kept if not self._folder.touch(self._key(each), each.place)]

        # Behind the pages that are on their way, which would else count as missing.
        self._copies.append((Fence(), partial(self._in_background, touch)))

    def start_restore(self, pages: Mapping[Entry, int]) -> None:
        batches = list(self._batches(list(pages.items())))
        # Readers work far apart, or each would commit the same huge pages of the cache.
        run = -(-len(batches) // _BUFFERS)
        self._unread = deque(batch for first in range(run) for batch in batches[first::run])
        self._unreadable = set()
        self._start_reads()

    def restore_result(self) -> Collection[Entry] | None:
        running = self._unread or any(read.is_wanted for read in self._reads.values())
        return None if running else self._unreadable

    def cancel_restore(self) -> None:
        self._unread.clear()
        for read in self._reads.values():
            with read.lock:
                read.is_wanted = False

    def advance(self, *, wait: bool) -> Sequence[Entry]:
        if wait:
            self._wait()
        for task in [task for task in self._reads if task.done()]:
            self._finish_read(task)
        while self._copies and self._copies[0][0].has_passed():
            self._copies.popleft()[1]()
        self._start_reads()
        missing: list[Entry] = []
        while self._writes and self._writes[0][0].done():
            write, buffer = self._writes.popleft()
            if buffer is not None:
                self._for_writing.append(buffer)
            try:
                missing += write.result() or ()
            except OSError as error:
                self._pause_writing(error)
        return missing

    def close(self) -> None:
        for threads in (self._readers, self._writer):
            threads.shutdown(cancel_futures=True)

    def _wait(self) -> None:
        if self._copies:
            self._copies[0][0].wait()
        else:
            running = [*self._reads, *([self._writes[0][0]] if self._writes else [])]
            futures.wait(running, _WAIT_SECONDS, futures.FIRST_COMPLETED)

    def _start_reads(self) -> None:
        while self._unread and self._for_reading:
            read = _Read(self._unread.popleft(), self._for_reading.pop())
            records = _views(self._records(read.buffer, read.batch))
            self._reads[_submit(self._readers, partial(self._read, read, records))] = read

    def _finish_read(self, task: _Task) -> None:
        read, fence = self._reads.pop(task), Fence()
        if read.is_wanted:
            self._unreadable.update(task.result() or ())
            if not self._copier.is_thread_safe:
                fence = self._copy_in(read)
        self._copies.append((fence, partial(self._for_reading.append, read.buffer)))

    def _read(self, read: _Read, records: Sequence[memoryview]) -> Sequence[Entry]:
        unreadable = []
        for entry, record in zip(read.batch.entries, records, strict=True):
            if not self._folder.read(self._key(entry), record):
                # Kernels weigh a page's unused places with zero, so it must never hold a NaN.
                record[:] = bytes(len(record))
                unreadable.append(entry)
        with read.lock:
            if read.is_wanted and self._copier.is_thread_safe:
                self._copy_in(read)
        return unreadable

    def _copy_in(self, read: _Read) -> Fence:
        batch = read.batch
        return self._copier.copy_in(batch.group, batch.pages, self._records(read.buffer, batch))

    def _write(self, batch: _Batch, records: Sequence[memoryview]) -> None:
        page_bytes = self._copier.page_bytes[batch.group]
        for entry, record in zip(batch.entries, records, strict=True):
            if self._is_kept(entry):
                key = self._key(entry)
                self._folder.write(key, record, page_bytes, entry.place, is_spare=entry.is_spare)

    def _in_background(
        self, work: Callable[[], Sequence[Entry] | None], buffer: Tensor | None = None
    ) -> None:
        self._writes.append((_submit(self._writer, work), buffer))

    def _pause_writing(self, error: OSError) -> None:
        if not self._retry_at:
            log.warning(
                "Cannot write to %s: %s. Requests are served as before, and writing is tried "
                "again every %d s. Free some space there, or lower --kv-cache-dir-bytes.",
                self._folder.path,
                error.strerror,
                _RETRY_SECONDS,
            )
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _is_kept(self, entry: Entry) -> bool:
        full_bytes = self._copier.page_bytes.get(FULL, 0)
        before = entry.place * record_bytes(full_bytes) if full_bytes else 0
        return before <= self._longest_bytes

    def _batches(self, pages: Sequence[tuple[Entry, int]]) -> Iterator[_Batch]:
        for group, pairs in groupby(pages, lambda pair: pair[0].group):
            entries, numbers = zip(*pairs, strict=True)
            count = (self._size - BLOCK_BYTES) // record_bytes(self._copier.page_bytes[group])
            for start in range(0, len(entries), count):
                yield _Batch(group, entries[start : start + count], numbers[start : start + count])

    def _records(self, buffer: Tensor, batch: _Batch) -> Tensor:
        size = record_bytes(self._copier.page_bytes[batch.group])
        return buffer[: len(batch.pages) * size].view(-1, size)

    def _key(self, entry: Entry) -> str:
        named = repr(tuple(entry.group)).encode() + entry.name
        return hashlib.blake2b(named, digest_size=16, key=self._identity).hexdigest()


def _submit(threads: futures.Executor, work: Callable[[], Sequence[Entry] | None]) -> _Task:
    try:
        return threads.submit(work)
    except RuntimeError:  # Python stops all pools before it closes a model that was left open
        task = _Task()
    try:
        task.set_result(work())
    except OSError as error:
        task.set_exception(error)
    return task


def _views(records: Tensor) -> list[memoryview]:
    return [record.data for record in records.numpy()]
