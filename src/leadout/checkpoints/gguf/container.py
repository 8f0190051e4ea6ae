"""A GGUF file's header: its keys, and where its tensors lie.

The `gguf` package makes two arrays for each string, and so takes many seconds over a vocabulary.
"""

import math
import mmap
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from leadout.checkpoints.config import Config
from leadout.checkpoints.extents import Extent, check_extents, check_length
from leadout.checkpoints.files import refuse_pointer
from leadout.errors import CheckpointError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 256 * 2**20
# Keys, tensors and array items together. The largest vocabularies need a third of it.
MAX_ITEMS = 2**22
# As `struct` and NumPy spell them.
NUMBER_FORMATS: Mapping[int, str] = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}

_MAX_DIMENSIONS = 4
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
_PART = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf", re.DOTALL)


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    path: Path
    # Row-major, which is the reverse of the file's order.
    shape: tuple[int, ...]
    # Such as "Q4_K", or "type 99" for one that the `gguf` package does not know.
    kind: str
    offset: int

    @property
    def row_bytes(self) -> int:
        """0 if the type is unknown."""
        if self.kind not in GGMLQuantizationType.__members__:
            return 0
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.kind]]
        if self.shape[-1] % weights:
            raise _damaged(self.path, f"the rows of {self.name} are not whole {self.kind} blocks")
        return self.shape[-1] // weights * size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True, kw_only=True)
class GgufFile:
    path: Path
    values: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]
    # Each key's type and value, and the table of tensors, as they stand in the file.
    encoded: Mapping[str, bytes]
    table: bytes
    alignment: int
    data_start: int

    @property
    def keys(self) -> Config:
        return Config(self.values, str(self.path))

    @property
    def architecture(self) -> str:
        return self.keys.text("general.architecture")

    @property
    def parts(self) -> int:
        return max(self.keys.count("split.count", 1, least=0, most=99_999), 1)


class Contents(Protocol):
    """A file's bytes, wherever they are."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...


def read_part(path: Path) -> GgufFile | None:
    """`None` if there is no such file."""
    try:
        with path.open("rb") as file:
            if not file.read(1):  # an empty file cannot be mapped
                return parse_part(path, b"")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return parse_part(path, data)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def parse_part(path: Path, data: Contents) -> GgufFile:
    refuse_pointer(data[:100], path)
    if data[:4] != MAGIC:
        raise CheckpointError(
            f"{path} is a file, but not GGUF; give a GGUF file, a folder of safetensors or a Hub id"
        )
    return _Parser(path, data).parse()


def read_gguf(path: Path, read: Callable[[Path], GgufFile | None] = read_part) -> GgufFile:
    """Given any part of a split file, it gives the first part's keys and all the tensors."""
    if not (given := read(path)):
        raise CheckpointError(f"cannot read {path}: No such file or directory")
    if (count := given.parts) == 1:
        return given
    if not (named := _PART.fullmatch(path.name)):
        raise CheckpointError(
            f"{path} is one of {count} parts; "
            f"give them back their names, from NAME-00001-of-{count:05}.gguf on"
        )
    parts, tensors = [], dict[str, TensorInfo]()
    for index in range(count):
        sibling = path.with_name(f"{named[1]}-{index + 1:05}-of-{count:05}.gguf")
        if not (part := given if sibling == path else read(sibling)):
            raise CheckpointError(f"{sibling} is missing; keep all {count} parts in one folder")
        misplaced = (part.values.get("split.no"), part.parts) != (index, count)
        if misplaced or tensors.keys() & part.tensors.keys():
            raise _damaged(sibling, f"it is not part {index + 1} of the same {count}")
        parts.append(part)
        tensors.update(part.tensors)
    if len(tensors) != parts[0].values.get("split.tensors.count", len(tensors)):
        raise _damaged(path, "its parts come from different splits")
    return replace(parts[0], tensors=tensors)


def rounded(number: float) -> float:
    """The shortest decimal with the same FP32 value, which is what the converter was given."""
    return float(str(np.float32(number)))


def _damaged(path: Path, fault: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {fault}; download or convert it again")


class _Parser:
    def __init__(self, path: Path, data: Contents) -> None:
        self._path, self._data = path, data
        self._position, self._items = len(MAGIC), 0

    def parse(self) -> GgufFile:
        if (version := self._number("<I")) not in (2, 3):
            kind = f"GGUF version {version}" if version & 0xFFFF else "big-endian"
            raise CheckpointError(
                f"{self._path} is {kind}; little-endian versions 2 and 3 are read"
            )
        tensor_count, key_count = self._count(), self._count()
        values, encoded = {}, {}
        for _ in range(key_count):
            key, start = self._text(), self._position
            if key in values:
                raise _damaged(self._path, f"the key {key!r} stands twice")
            values[key] = self._value(self._number("<I"))
            encoded[key] = self._data[start : self._position]
        start = self._position
        listed = [self._tensor() for _ in range(tensor_count)]
        alignment = Config(values, str(self._path)).count(
            "general.alignment", GGUF_DEFAULT_ALIGNMENT
        )
        data_start = self._position + -self._position % alignment
        tensors = {t.name: replace(t, offset=data_start + t.offset) for t in listed}
        if len(tensors) < len(listed):
            raise _damaged(self._path, "two tensors have one name")
        extents = (
            Extent(each.offset, each.nbytes if each.row_bytes else None, name)
            for name, each in tensors.items()
        )
        check_extents(self._path, len(self._data), self._position, extents, alignment=alignment)
        return GgufFile(
            path=self._path,
            values=values,
            tensors=tensors,
            encoded=encoded,
            table=self._data[start : self._position],
            alignment=alignment,
            data_start=data_start,
        )

    def _tensor(self) -> TensorInfo:
        name, dimensions = self._text(), self._number("<I")
        if dimensions > _MAX_DIMENSIONS or not name.isprintable():
            raise _damaged(self._path, f"the entry of the tensor {name[:64]!r} makes no sense")
        shape = tuple(reversed([self._number("<Q") for _ in range(dimensions)])) or (1,)
        kind, offset = self._number("<I"), self._number("<Q")
        return TensorInfo(name, self._path, shape, _TYPE_NAMES.get(kind, f"type {kind}"), offset)

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._text()
        if kind != GGUFValueType.ARRAY:
            value = self._number(self._format(kind))
            return rounded(value) if kind == GGUFValueType.FLOAT32 else value
        kind, count = self._number("<I"), self._count()
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        dtype = np.dtype(self._format(kind))
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _format(self, kind: int) -> str:
        if kind not in NUMBER_FORMATS:
            raise _damaged(self._path, "a key holds nested arrays, or a value of no known type")
        return NUMBER_FORMATS[kind]

    def _count(self) -> int:
        count: int = self._number("<Q")
        self._items += count
        if self._items > MAX_ITEMS:
            raise _damaged(self._path, f"its header has more than {MAX_ITEMS:,} items")
        return count

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > MAX_HEADER_BYTES:
            raise _damaged(self._path, "its header is larger than the limit of 256 MiB")
        check_length(self._path, len(self._data), self._position)
        return self._data[start : self._position]
