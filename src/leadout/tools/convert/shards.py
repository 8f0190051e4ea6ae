"""Safetensors files whose size is known beforehand, and which are written piece by piece.

The `safetensors` package wants all of a file's tensors in memory at once.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from leadout.checkpoints.safetensors.headers import DTYPES
from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError

CHUNK_BYTES = 16 * 2**20

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Bytes = bytes | memoryview
# Bytes, and where in their file they belong.
Chunks = Iterable[tuple[int, Bytes]]


class Entry(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Piece(Protocol):
    """Tensors that are made together."""

    def entries(self) -> Sequence[Entry]: ...

    def data(self) -> Iterator[tuple[str, Bytes]]:
        """By tensor name. A tensor may come in several consecutive parts."""


class ShardFile(Protocol):
    @property
    def entries(self) -> Sequence[Entry]: ...

    @property
    def nbytes(self) -> int: ...

    def chunks(self) -> Chunks: ...


def read_range(path: Path, start: int, size: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            file.seek(start)
            for done in range(0, size, CHUNK_BYTES):
                wanted = min(CHUNK_BYTES, size - done)
                if len(chunk := file.read(wanted)) < wanted:
                    raise CheckpointError(f"{path} has become shorter while it was being read")
                yield chunk
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def copy_chunks(path: Path, size: int) -> Chunks:
    return zip(range(0, size, CHUNK_BYTES), read_range(path, 0, size), strict=True)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


class CopiedTensor(NamedTuple):
    stored: StoredTensor

    def entries(self) -> list[Entry]:
        return [Entry(self.stored.name, self.stored.dtype, self.stored.shape)]

    def data(self) -> Iterator[tuple[str, Bytes]]:
        stored = self.stored
        return (
            (stored.name, part) for part in read_range(stored.path, stored.offset, stored.nbytes)
        )


class CopiedShard:
    """A file in which nothing changes. It keeps its digest, so the Hub need not store it again."""

    def __init__(self, tensors: Sequence[StoredTensor]) -> None:
        self._path = tensors[0].path
        self.entries = [Entry(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors]
        self.nbytes = max(tensor.offset + tensor.nbytes for tensor in tensors)

    def chunks(self) -> Chunks:
        return copy_chunks(self._path, self.nbytes)


class NewShard:
    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        # Widest items first, which keeps every tensor aligned to its item size.
        self.entries = sorted(
            (entry for piece in pieces for entry in piece.entries()),
            key=lambda entry: (-entry.dtype.itemsize, entry.name),
        )
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._starts, end = {}, 0
        for entry in self.entries:
            self._starts[entry.name], end = end, end + entry.nbytes
            header[entry.name] = {
                "dtype": DTYPE_NAMES[entry.dtype],
                "shape": entry.shape,
                "data_offsets": (self._starts[entry.name], end),
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.nbytes = len(self._header) + end

    def chunks(self) -> Chunks:
        places = dict(self._starts)
        for piece in self._pieces:
            for name, part in piece.data():
                yield len(self._header) + places[name], part
                places[name] += len(part)
        assert all(places[e.name] == self._starts[e.name] + e.nbytes for e in self.entries)
        # Last, so that no progress shows while the first piece, such as a calibration, is made.
        yield 0, self._header
