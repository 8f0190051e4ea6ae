"""Keeping the page cache out of a model's way.

The operating system gives its file cache up to a program that needs the memory, but not reliably to
a GPU that shares the host's. On a DGX Spark, a cache that a download has filled fails the GPU's
allocations.
"""

import logging
import mmap
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from leadout.backends.cuda.memory import RUNTIME_BYTES
from leadout.backends.device_memory import DeviceMemory, device_memory, gibibytes

log = logging.getLogger(__name__)

_RECLAIM_STEP_BYTES = 256 * 2**20
_SWEEP_BYTES = 2**30


def crowds_out(memory: DeviceMemory, stored_bytes: int, loaded_bytes: int) -> bool:
    """Whether what has been read must be evicted. Files that stay make the next start quick."""
    if not memory.is_hosts:
        memory, loaded_bytes = device_memory(torch.device("cpu")), 0
    return stored_bytes + loaded_bytes > memory.available_bytes / 2


def make_room_for_cuda(gpu: int) -> None:
    """Before CUDA starts, which allocates too."""
    exists = torch.cuda.is_available() and gpu < torch.cuda.device_count()
    if exists and torch.cuda.get_device_properties(gpu).is_integrated:
        make_room(RUNTIME_BYTES)


def make_room(needed_bytes: int, files: Iterable[Path] = ()) -> None:
    """Turn file cache into so much free memory, starting with these files. It needs no root."""
    if psutil.virtual_memory().free >= needed_bytes:
        return
    log.info("Freeing %s for the GPU from the page cache", gibibytes(needed_bytes))
    _drop(files)
    # Other files go when a program touches as much memory, which is free once it lets go.
    held: list[object] = []
    while psutil.virtual_memory().free + len(held) * _RECLAIM_STEP_BYTES < needed_bytes:
        host = device_memory(torch.device("cpu"))
        if host.available_bytes - _RECLAIM_STEP_BYTES < host.reserve_bytes:
            break  # any more would swap
        held.append(block := np.empty(_RECLAIM_STEP_BYTES, np.uint8))
        block[:: mmap.PAGESIZE] = 1


class Sweeper:
    """Drops whole files from the cache again as they are read.

    Evicting a tensor spares the pages that it shares with others, which add up to gigabytes.
    """

    def __init__(self, files: Collection[Path]) -> None:
        self._files = files
        self._read_bytes = 0

    def __call__(self, read_bytes: int) -> None:
        self._read_bytes += read_bytes
        if self._read_bytes >= _SWEEP_BYTES:
            self._read_bytes = 0
            _drop(self._files)


def _drop(files: Iterable[Path]) -> None:
    for path in files:
        with suppress(OSError), path.open("rb", buffering=0) as file:
            with suppress(OSError):  # some read-only file systems refuse it
                os.fdatasync(file.fileno())  # a fresh download's pages go only once written
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
