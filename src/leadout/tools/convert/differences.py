"""How two checkpoints differ in their settings and tensors."""

import hashlib
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.gguf.checkpoint import GgufCheckpoint
from leadout.checkpoints.gguf.matrices import GgufTensor
from leadout.checkpoints.names import under_plain_names
from leadout.checkpoints.tensors import StoredTensor
from leadout.tools.convert.patterns import generalize, ranges
from leadout.tools.convert.shards import CHUNK_BYTES, DTYPE_NAMES, bytes_of
from leadout.tools.convert.sweep import Progress, Tally

Change = Literal["removed", "added", "type", "shape", "values"]

_WIDE_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_MAX_DEPTH = 8
# Vocabularies and templates are longer, and are given by their digest.
_MAX_VALUE_BYTES = 1024
# The projections that a module of stacked experts holds.
_STACKS = {
    **dict.fromkeys(("input_linear", "gate_up_proj"), ("gate_proj", "up_proj")),
    "output_linear": ("down_proj",),
    **{name: (name,) for name in ("gate_proj", "up_proj", "down_proj")},
}
_STACKED = re.compile(rf"(.*?)(?:\.switch_mlp|\.experts)?\.({'|'.join(_STACKS)})(\.\w+)?")


@dataclass(frozen=True)
class Setting:
    key: str
    # `None` where it is absent.
    a: Any
    b: Any


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that changed alike, and whose names differ only in layer and expert."""

    name: str
    layers: str | None
    change: Change
    count: int
    # Type and shape, as in "BF16 [8, 64]".
    a: str | None
    b: str | None
    # The largest |b - a| / |a| among them, if they hold plain floats.
    relative_difference: float | None


def compare_settings(a: Checkpoint, b: Checkpoint) -> list[Setting]:
    """A GGUF file beside a folder is compared by the config that its keys amount to."""
    if isinstance(a, GgufCheckpoint) and isinstance(b, GgufCheckpoint):
        ours, theirs = dict(_keys(a)), dict(_keys(b))
    else:
        ours, theirs = dict(_settings(a)), dict(_settings(b))
    keys = sorted(ours.keys() | theirs.keys())
    pairs = (Setting(key, ours.get(key), theirs.get(key)) for key in keys)
    return [pair for pair in pairs if pair.a != pair.b]


def _keys(source: GgufCheckpoint) -> Iterator[tuple[str, Any]]:
    for key, encoded in source.gguf.encoded.items():
        if len(encoded) > _MAX_VALUE_BYTES:
            yield key, _digest(encoded)
        else:
            yield from _flatten(key, source.gguf.values.get(key))


def _settings(source: Checkpoint) -> Iterator[tuple[str, Any]]:
    yield from _flatten("config", source.config().values)
    yield from _flatten("generation_config", source.generation_config().values)
    tokenizer_config = dict(source.tokenizer_config())
    inline = tokenizer_config.pop("chat_template", None)
    yield from _flatten("tokenizer_config", tokenizer_config)
    if (template := source.folder / "chat_template.jinja").is_file():
        yield "chat_template", _digest(template.read_bytes())
    elif inline is not None:
        yield "chat_template", _digest(str(inline).encode(errors="replace"))
    if (tokenizer := source.folder / "tokenizer.json").is_file():
        yield "tokenizer.json", _digest(tokenizer.read_bytes())


def _flatten(key: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        for name, inner in value.items():
            yield from _flatten(f"{key}.{name}", inner, depth + 1)
    else:
        # Python reads NaN and Infinity, but a report must be JSON, which has neither.
        yield key, json.loads(json.dumps(value), parse_constant=str)


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()[:16]}"


def compare_tensors(
    a: Mapping[str, StoredTensor],
    b: Mapping[str, StoredTensor],
    progress: Progress,
    *,
    values: bool = True,
) -> tuple[list[TensorGroup], int]:
    """The differences, and how many tensors have none. Without `values`, only headers are read."""
    a, b = under_plain_names(a), under_plain_names(b)
    a, b = _unstacked(a, b), _unstacked(b, a)
    comparable = {name for name in a.keys() & b.keys() if values and _comparable(a[name], b[name])}
    tally = Tally(progress, sum(a[name].nbytes for name in comparable))
    groups: dict[tuple[str, Change, str | None, str | None], list[tuple[int | None, float]]]
    groups, same = defaultdict(list), 0
    for name in [*_in_file_order(a), *sorted(b.keys() - a.keys())]:
        ours, theirs, distance = a.get(name), b.get(name), None
        change = _change(ours, theirs)
        if name in comparable:
            distance = _distance(a[name], b[name])
            tally(a[name].nbytes)
            change = change or (None if distance is None else "values")
        if change is None:
            same += 1
        else:
            template, layer = generalize(name)
            key = template, change, _describe(ours), _describe(theirs)
            groups[key].append((layer, math.nan if distance is None else distance))
    found = [_group(*key, members) for key, members in groups.items()]
    return sorted(found, key=lambda group: (group.name, group.change, group.layers or "")), same


def _unstacked(
    tensors: Mapping[str, StoredTensor], other: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Experts one by one, unless the other side stacks them alike."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if len(tensor.shape) == 3 and name not in other and (found := _STACKED.fullmatch(name)):
            parent, stack, leaf = found.groups(".weight")
            parts = itertools.product(range(tensor.shape[0]), _STACKS[stack])
            rows = result.pop(name).shape[1] // len(_STACKS[stack])
            for index, (expert, projection) in enumerate(parts):
                part = tensor.rows(index * rows, (index + 1) * rows)
                result[f"{parent}.experts.{expert}.{projection}{leaf}"] = part
    return result


def _in_file_order(tensors: Mapping[str, StoredTensor]) -> list[str]:
    return sorted(tensors, key=lambda name: (str(tensors[name].path), tensors[name].offset))


def _group(
    name: str,
    change: Change,
    a: str | None,
    b: str | None,
    members: Sequence[tuple[int | None, float]],
) -> TensorGroup:
    layers = ranges(layer for layer, _ in members if layer is not None) or None
    largest = max((distance for _, distance in members if math.isfinite(distance)), default=None)
    return TensorGroup(name, layers, change, len(members), a, b, largest)


def _kind(tensor: StoredTensor) -> str:
    packed = tensor.kind if isinstance(tensor, GgufTensor) else None
    return packed.upper() if packed else DTYPE_NAMES[tensor.dtype]


def _shape(tensor: StoredTensor) -> tuple[int, ...]:
    return tensor.weight_shape if isinstance(tensor, GgufTensor) else tensor.shape


def _describe(tensor: StoredTensor | None) -> str | None:
    return f"{_kind(tensor)} {list(_shape(tensor))}" if tensor else None


def _change(a: StoredTensor | None, b: StoredTensor | None) -> Change | None:
    if a is None or b is None:
        return "added" if a is None else "removed"
    if _shape(a) != _shape(b):
        return "shape"
    return "type" if _kind(a) != _kind(b) else None


def _comparable(a: StoredTensor, b: StoredTensor) -> bool:
    floats = a.dtype in _WIDE_FLOATS and b.dtype in _WIDE_FLOATS
    return _shape(a) == _shape(b) and a.nbytes > 0 and (floats or _kind(a) == _kind(b))


def _distance(a: StoredTensor, b: StoredTensor) -> float | None:
    """`None` for the same bytes, and NaN for codes, whose distance means nothing."""
    # Revisions in the Hub's cache share the files that did not change.
    if a.offset == b.offset and a.path.samefile(b.path):
        return None
    pieces = (torch.split(tensor.read().flatten(), CHUNK_BYTES // 8) for tensor in (a, b))
    parts = list(zip(*pieces, strict=True))
    if a.dtype == b.dtype and all(np.array_equal(bytes_of(x), bytes_of(y)) for x, y in parts):
        return None
    if a.dtype not in _WIDE_FLOATS:
        return math.nan
    error = math.hypot(*(float((x.double() - y.double()).norm()) for x, y in parts))
    size = math.hypot(*(float(x.double().norm()) for x, _ in parts))
    return error / size if size else math.nan
