"""A mapping of part of a file, which holds no descriptor.

Before Python 3.13, each `mmap.mmap` keeps one open. A layer's experts are 1,536 tensors, and macOS
allows a process 256 descriptors.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_int64
_LIBC.mmap.restype = c_void_p
_LIBC.munmap.argtypes = c_void_p, c_size_t
_FAILED = c_void_p(-1).value


def map_range(
    path: Path, start: int, size: int, on_unmapped: Callable[[], None] | None = None
) -> ctypes.Array[ctypes.c_ubyte]:
    """It ends when the result is dropped. Writing to it does not change the file."""
    skip = start % mmap.ALLOCATIONGRANULARITY
    length, access = skip + size, mmap.PROT_READ | mmap.PROT_WRITE
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < start + size:  # reading there would kill the process
            raise ValueError("the file ends early")
        address = _LIBC.mmap(None, length, access, mmap.MAP_PRIVATE, file.fileno(), start - skip)
        if address == _FAILED:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))

    def unmap() -> None:
        _LIBC.munmap(address, length)
        if on_unmapped:
            on_unmapped()

    data = (ctypes.c_ubyte * size).from_address(address + skip)
    # While Python exits, another thread may still be reading.
    weakref.finalize(data, unmap).atexit = False
    return data
