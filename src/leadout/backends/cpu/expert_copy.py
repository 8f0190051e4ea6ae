"""Finding or writing the copy of a checkpoint's routed experts, and restoring damaged ones.

Checkpoints share a copy only once every byte of it has been compared with their own experts.
Later starts skip that until the checkpoint's files, the precision or the packing code change.
"""

import errno
import fcntl
import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leadout.backends.cpu import expert_file
from leadout.backends.cpu.expert_file import Packed, Record
from leadout.backends.cpu.expert_folder import ExpertFolder, hold, remove_if_idle
from leadout.backends.device_memory import gibibytes
from leadout.backends.offload import ExpertSource, Offload
from leadout.checkpoints.staging import staged
from leadout.errors import CheckpointError, LeadoutError

log = logging.getLogger(__name__)

# Packs the expert of this number from the checkpoint.
Repack = Callable[[int], Packed]
Checksum = Callable[[NDArray[np.uint8]], int]


class Copy(NamedTuple):
    path: Path
    # Its reads bypass the page cache, and the copy is not removed while it is open.
    descriptor: int
    records: list[Record]


class _Opened(NamedTuple):
    path: Path
    file: BinaryIO
    records: list[Record]


def open_copy(
    offload: Offload,
    source: ExpertSource,
    experts: Iterator[Packed],
    repack: Repack,
    checksum: Checksum,
) -> Copy:
    """`experts` are read only if no copy is linked to the source as it is now."""
    folder = ExpertFolder(source.folder, source.checkpoint)
    try:
        with ExitStack() as stack:
            copy = _open(folder.linked_copy(source.identity), stack)
            is_alone = stack.enter_context(folder.locked(wait=not copy))
            if not copy:
                copy, compared = _find_equal(folder, offload, experts, checksum, stack)
                if not copy:
                    folder.unlink()
                    folder.remove_stale()
                    experts = itertools.chain(map(repack, range(compared)), experts)
                    copy = _write(folder.new_copy(), offload, experts, stack)
                folder.link(source.identity, copy.path, offload.experts)
            if is_alone:
                folder.remove_stale()
            log.info("Reading the routed experts from their copy in %s", copy.path)
            return Copy(copy.path, _uncached(copy.file), copy.records)
    except OSError as error:
        problem = f"cannot write a copy of the experts to {source.folder}: {error}"
        raise LeadoutError(problem) from None


class Restorer:
    """Gives an expert that could not be read as it was written, and puts it back in the copy."""

    def __init__(self, copy: Copy, repack: Repack) -> None:
        self._path, self._records, self._repack = copy.path, copy.records, repack
        self._restored = 0

    def __call__(self, number: int, error: int) -> NDArray[np.uint8]:
        cause = "the file ends early" if error == errno.ENODATA else os.strerror(error)
        fault = f"expert {number} in {self._path} is damaged ({cause if error else 'bad checksum'})"
        try:
            record, data = self._repack(number)
            if record != self._records[number]:
                raise CheckpointError("the checkpoint has changed since the start")
        except CheckpointError as failure:
            raise LeadoutError(f"{fault}, and {failure}; start the server again") from None
        self._restored += 1
        if self._restored.bit_count() == 1:  # a large hole has thousands
            log.warning(
                "Restoring from the checkpoint: %s, %d so far. Check the disk.",
                fault,
                self._restored,
            )
        # If it cannot be written, it is restored again whenever it is read.
        with suppress(OSError), self._path.open("r+b") as file:
            file.seek(sum(each.nbytes for each in self._records[:number]))
            file.write(data.data)
            expert_file.sync(file)
        return data


def _open(path: Path | None, stack: ExitStack) -> _Opened | None:
    if path is None:
        return None
    try:
        file = stack.enter_context(path.open("rb"))
    except OSError:
        return None
    if not (records := expert_file.read_records(file)):
        return None
    hold(file)
    return _Opened(path, file, records)


def _find_equal(
    folder: ExpertFolder,
    offload: Offload,
    experts: Iterator[Packed],
    checksum: Checksum,
    stack: ExitStack,
) -> tuple[_Opened | None, int]:
    """With the number of `experts` that it took. Copies without a sound index are removed."""
    equal, compared = [], 0
    for path in folder.copies():
        if not (copy := _open(path, stack)):
            remove_if_idle(path)
        elif len(copy.records) == offload.experts:
            copy.file.seek(0)
            equal.append(copy)
        else:
            copy.file.close()
    if equal:
        log.info("Comparing the routed experts with the copies in %s, once", equal[0].path.parent)
    while equal and compared < offload.experts:
        packed = next(experts)
        for copy in equal:
            if copy.records[compared] != packed.record or _differs(copy.file, packed, checksum):
                copy.file.close()  # with its lock, as it may be stale
        equal, compared = [copy for copy in equal if not copy.file.closed], compared + 1
    return equal[0] if equal else None, compared


def _differs(file: BinaryIO, packed: Packed, checksum: Checksum) -> bool:
    """Of the file's next expert. Damage is no difference, since it is restored when it is read."""
    found, start = np.zeros_like(packed.data), file.tell()
    with suppress(OSError):
        os.preadv(file.fileno(), [found.data], start)
    file.seek(start + len(found))
    expert_file.evict(file)
    return not np.array_equal(found, packed.data) and checksum(found) == packed.record.checksum


def _write(path: Path, offload: Offload, experts: Iterator[Packed], stack: ExitStack) -> _Opened:
    size, free = gibibytes(offload.total_bytes), shutil.disk_usage(path.parent).free
    if free < offload.total_bytes:
        raise LeadoutError(
            f"a copy of the routed experts needs {size} in {path.parent}, which has "
            f"{gibibytes(free)} free; make room, or set XDG_CACHE_HOME to a larger disk"
        )
    log.warning("Writing a copy of the routed experts (%s) to %s, once.", size, path)
    file, publish = stack.enter_context(staged(path))
    records = expert_file.write(file, experts)
    publish()
    hold(file)
    return _Opened(path, file, records)


def _uncached(file: BinaryIO) -> int:
    """On a file system without direct reads, the page cache takes only memory that is free."""
    descriptor = os.dup(file.fileno())
    with suppress(OSError):
        if hasattr(fcntl, "F_NOCACHE"):
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        else:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    return descriptor
