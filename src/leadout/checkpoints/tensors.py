"""Where a tensor lies in a file, and reading it on demand.

The `safetensors` package maps a whole file and keeps every touched page resident while it is open.
Here each tensor has a mapping of its own, which ends when the tensor is dropped.
"""

import contextlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from leadout.checkpoints.mapping import map_range
from leadout.errors import CheckpointError

_SMALLEST_MAPPING = 64 * 1024


@dataclass(frozen=True, kw_only=True)
class Reading:
    # Whether to clear what has been read from the page cache.
    evict: bool = False
    # Gives so many bytes to read a tensor into. Without it, a large tensor is mapped.
    buffer: Callable[[int], torch.Tensor] | None = None


MAPPED = Reading()


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> Self:
        """A range of rows, with all the leading dimensions taken as one."""
        width = self.shape[-1]
        offset = self.offset + start * width * self.dtype.itemsize
        return replace(self, shape=(stop - start, width), offset=offset)

    def read(self, reading: Reading = MAPPED) -> torch.Tensor:
        """It may be a view of the file, and is not to be kept."""
        mappable = self.nbytes >= _SMALLEST_MAPPING and self.offset % self.dtype.itemsize == 0
        try:
            data = self._map(reading) if mappable and not reading.buffer else self._copy(reading)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {self.name} from {self.path}: {error}") from None
        return data.view(self.dtype).view(self.shape)

    def _map(self, reading: Reading) -> torch.Tensor:
        place = self.path, self.offset, self.nbytes
        # Mapped pages cannot be evicted.
        data = map_range(*place, partial(_evict, *place) if reading.evict else None)
        return torch.frombuffer(data, dtype=torch.uint8)

    def _copy(self, reading: Reading) -> torch.Tensor:
        size = self.nbytes
        data = reading.buffer(size) if reading.buffer else torch.empty(size, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.numpy().data) != size:
                raise ValueError("the file ends early")
        if reading.evict and size >= _SMALLEST_MAPPING:
            _evict(self.path, self.offset, size)
        return data


def _evict(path: Path, start: int, size: int) -> None:
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
