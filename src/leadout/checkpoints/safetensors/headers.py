"""The headers of safetensors files, which locate every tensor."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from leadout.checkpoints.extents import DOWNLOAD_AGAIN, Extent, check_extents, check_length
from leadout.checkpoints.files import MAX_JSON_BYTES, parse_object, refuse_pointer
from leadout.checkpoints.safetensors.index import shard_names
from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError, UnsupportedTypeError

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
            refuse_pointer(file.peek(), path)
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > MAX_JSON_BYTES:
                raise CheckpointError(f"{path} is not a safetensors file")
            check_length(path, file_bytes, 8 + header_bytes)
            header = file.read(header_bytes)
    except FileNotFoundError:
        raise CheckpointError(
            f"{path} is missing; the weights must be complete and in safetensors"
        ) from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    return parse_header(path, header, file_bytes, str(path))


def parse_header(
    path: Path, header: bytes, file_bytes: int, origin: str, remedy: str = DOWNLOAD_AGAIN
) -> dict[str, StoredTensor]:
    """`header` is the JSON that follows the first 8 bytes of `path`, which need not exist yet."""
    entries, data_start = parse_object(header, f"the header of {path}"), 8 + len(header)
    entries.pop("__metadata__", None)
    tensors = {name: _entry(path, name, entry, data_start) for name, entry in entries.items()}
    extents = (Extent(each.offset, each.nbytes, name) for name, each in tensors.items())
    check_extents(origin, file_bytes, data_start, extents, remedy=remedy)
    return tensors


def _entry(path: Path, name: str, entry: Mapping[str, Any], data_start: int) -> StoredTensor:
    try:
        dtype, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if dtype not in DTYPES:
            raise UnsupportedTypeError(
                f"{name} in {path} has the type {dtype}, which is not supported; "
                f"{UnsupportedTypeError.REMEDY}"
            )
        numbers = (*shape, begin, end)
        whole = set(map(type, numbers)) == {int} and min(numbers) >= 0
        if whole and math.prod(shape) * DTYPES[dtype].itemsize == end - begin:
            return StoredTensor(name, path, DTYPES[dtype], shape, data_start + begin)
    except (KeyError, TypeError, ValueError):
        pass
    raise CheckpointError(f"the header of {path} is damaged at {name}; download the file again")
