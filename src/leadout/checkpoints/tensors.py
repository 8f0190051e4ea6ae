"""The tensors of a safetensors checkpoint: all the headers at once, the data on demand.

The `safetensors` package maps a whole file and keeps every touched page resident while it is open.
Here each tensor has a mapping of its own, which ends when the tensor is dropped.
"""

import contextlib
import math
import mmap
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from leadout.checkpoints.files import MAX_JSON_BYTES, parse_object, read_json
from leadout.errors import CheckpointError

INDEX = "model.safetensors.index.json"
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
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
        skip = self.offset % mmap.ALLOCATIONGRANULARITY
        start, size = self.offset - skip, skip + self.nbytes
        with self.path.open("rb", buffering=0) as file:
            data = mmap.mmap(file.fileno(), size, offset=start, access=mmap.ACCESS_COPY)
        if reading.evict:
            # This runs once the mapping is gone; mapped pages cannot be evicted.
            weakref.finalize(data, _evict, self.path, start, size)
        return torch.frombuffer(data, dtype=torch.uint8, offset=skip)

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


def shard_names(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return ["model.safetensors"]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(v) is str for v in weight_map.values()):
        raise CheckpointError(f"{folder / INDEX} has no weight_map from tensors to files")
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{folder / INDEX} names {name}, which is outside its folder")
    return names


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in shard_names(folder):
        shard = read_header(folder / name)
        if twice := min(shard.keys() & tensors.keys(), default=None):
            raise CheckpointError(f"{twice} is in both {tensors[twice].path} and {folder / name}")
        tensors.update(shard)
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size
            opening = file.read(8)
            header_bytes = int.from_bytes(opening, "little")
            if opening == b"version ":
                raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull`")
            if header_bytes > MAX_JSON_BYTES:
                raise CheckpointError(f"{path} is not a safetensors file")
            _check_length(path, file_bytes, 8 + header_bytes)
            header = file.read(header_bytes)
    except FileNotFoundError:
        raise CheckpointError(
            f"{path} is missing; the weights must be complete and in safetensors"
        ) from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    tensors = parse_header(path, header)
    _check_length(path, file_bytes, max((t.offset + t.nbytes for t in tensors.values()), default=0))
    return tensors


def parse_header(path: Path, header: bytes) -> dict[str, StoredTensor]:
    """`header` is the JSON that follows the first 8 bytes of `path`, which need not exist yet."""
    entries = parse_object(header, f"the header of {path}")
    entries.pop("__metadata__", None)
    return {name: _entry(path, name, entry, 8 + len(header)) for name, entry in entries.items()}


def _check_length(path: Path, file_bytes: int, needed_bytes: int) -> None:
    if file_bytes < needed_bytes:
        raise CheckpointError(
            f"{path} is truncated: it has {file_bytes:,} bytes and needs {needed_bytes:,}; "
            "delete it and download it again"
        )


def _entry(path: Path, name: str, entry: Mapping[str, Any], data_start: int) -> StoredTensor:
    try:
        dtype, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if dtype not in DTYPES:
            raise CheckpointError(f"{name} in {path} has the unsupported type {dtype}")
        numbers = (*shape, begin, end)
        whole = set(map(type, numbers)) == {int} and min(numbers) >= 0
        if whole and math.prod(shape) * DTYPES[dtype].itemsize == end - begin:
            return StoredTensor(name, path, DTYPES[dtype], shape, data_start + begin)
    except (KeyError, TypeError, ValueError):
        pass
    raise CheckpointError(f"the header of {path} is damaged at {name}; download the file again")
