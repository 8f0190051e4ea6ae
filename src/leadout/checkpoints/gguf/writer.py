"""Writing a GGUF file. Keys pass through as bytes, so one that we do not know is kept exactly."""

import os
import shutil
import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUF_VERSION, GGMLQuantizationType, GGUFValueType

from leadout.checkpoints.gguf.container import MAGIC, NUMBER_FORMATS, TensorInfo
from leadout.checkpoints.staging import remove_abandoned, staged
from leadout.errors import CheckpointError, OptionError

Scalar = bool | int | float | str
Value = Scalar | Sequence[Scalar]

# The types that llama.cpp insists on.
_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
}
_ITEM_TYPES = _TYPES | {int: GGUFValueType.INT32}
_COMPARED_BYTES = 2**20


def encode(value: Value) -> bytes:
    """As in `GgufFile.encoded`."""
    if isinstance(value, Scalar):
        kind = _TYPES[type(value)]
        return struct.pack("<I", kind) + _scalar(kind, value)
    kind = _ITEM_TYPES[type(value[0]) if value else str]
    items = (_scalar(kind, item) for item in value)
    return struct.pack("<IIQ", GGUFValueType.ARRAY, kind, len(value)) + b"".join(items)


def encode_table(tensors: Iterable[TensorInfo]) -> bytes:
    """Their offsets count from the start of the data."""
    return b"".join(
        _scalar(GGUFValueType.STRING, tensor.name)
        + struct.pack(f"<I{len(tensor.shape)}Q", len(tensor.shape), *reversed(tensor.shape))
        + struct.pack("<IQ", GGMLQuantizationType[tensor.kind], tensor.offset)
        for tensor in tensors
    )


def encode_header(
    keys: Mapping[str, bytes], tensors: int, table: bytes, alignment: int = GGUF_DEFAULT_ALIGNMENT
) -> bytes:
    entries = (_scalar(GGUFValueType.STRING, key) + value for key, value in keys.items())
    counts = struct.pack("<IQQ", GGUF_VERSION, tensors, len(keys))
    header = b"".join([MAGIC, counts, *entries, table])
    return header + bytes(-len(header) % alignment)


def write_file(path: Path, header: bytes, data: Iterable[bytes], data_bytes: int) -> None:
    """It appears whole or not at all, and never in place of a file with other content."""
    size = len(header) + data_bytes
    taken = OptionError(f"{path} exists, with other content; remove it or choose another name")
    if os.path.lexists(path) and not (path.is_file() and path.stat().st_size == size):
        raise taken
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(path)
        if (free := shutil.disk_usage(path.parent).free) < size:
            raise CheckpointError(
                f"{path} needs {size:,} bytes and its disk has {free:,} free; choose another"
            )
        with staged(path) as (file, publish):
            file.writelines(chain([header], data))
            file.flush()
            os.fsync(file.fileno())
            if not path.exists():
                publish()
            elif not _same_content(file, path):
                raise taken
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror}") from None


def _same_content(file: BinaryIO, path: Path) -> bool:
    file.seek(0)
    with path.open("rb") as other:
        while chunk := file.read(_COMPARED_BYTES):
            if chunk != other.read(len(chunk)):
                return False
        return not other.read(1)


def _scalar(kind: GGUFValueType, value: Scalar) -> bytes:
    if isinstance(value, str):
        text = value.encode()
        return struct.pack("<Q", len(text)) + text
    return struct.pack(NUMBER_FORMATS[kind], value)
