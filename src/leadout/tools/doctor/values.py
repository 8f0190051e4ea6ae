"""Reading the small tensors, in which one bad number spoils every output: scales and norms."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.safetensors.remote import CONNECTIONS, is_remote, read_range
from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError
from leadout.tools.doctor.findings import DOWNLOAD_AGAIN, Chart, examples

log = logging.getLogger(__name__)

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_E4M3_NAN = 0x7F
# Of affine codes. They may have either sign.
_OF_GROUPS = (".scales", ".biases")
# Tensors this close together are read at once, up to this much.
_GAP_BYTES = 2**16
_SPAN_BYTES = 2**24
_MOST_REQUESTS = 256
_LONG_READ_BYTES = 10**9

_Neighbours = Sequence[tuple[str, StoredTensor]]


def check_values(
    source: Checkpoint, tensors: Mapping[str, StoredTensor], chart: Chart
) -> dict[str, float]:
    """Returns the scales that are single numbers, by name."""
    by_file = defaultdict[Path, list[tuple[str, StoredTensor]]](list)
    for name, tensor in tensors.items():
        readable = tensor.dtype in (*_FLOATS, torch.float8_e4m3fn) and tensor.nbytes
        if readable and (_is_scale(name) or name.endswith(_OF_GROUPS) or len(tensor.shape) == 1):
            by_file[tensor.path].append((name, tensor))
    local, remote = list[_Neighbours](), list[_Neighbours]()
    for path, wanted in by_file.items():
        if _is_on_hub(source, path):
            remote += _spans(item for item in wanted if math.prod(item[1].shape) == 1)
        else:
            local += _spans(wanted)
    if any(_is_on_hub(source, path) for path in by_file):
        skipped = "Scales" if len(remote) > _MOST_REQUESTS else "Block scales"
        chart.notes.append(f"{skipped} and norms were not read in files that are not downloaded.")
        remote = remote if len(remote) <= _MOST_REQUESTS else []
    if (size := sum(tensor.nbytes for span in local for _, tensor in span)) > _LONG_READ_BYTES:
        log.info("Reading %.1f GB of scales", size / 1e9)

    singles, bad_scales, bad_vectors = dict[str, float](), list[str](), list[str]()
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for found in pool.map(partial(_examine, source), [*local, *remote]):
            for name, sound, single in found:
                if not sound:
                    (bad_scales if _is_scale(name) else bad_vectors).append(tensors[name].name)
                elif single is not None:
                    singles[name] = single
    if bad_scales:
        problem = f"a scale is zero, negative or not finite in {examples(bad_scales)}"
        chart.fault("scale_value", f"{problem}, which gives NaN or empty replies", DOWNLOAD_AGAIN)
    if bad_vectors:
        problem = f"a value is not finite in {examples(bad_vectors)}"
        chart.fault("not_finite", problem, DOWNLOAD_AGAIN)
    return singles


def _is_scale(name: str) -> bool:
    return "_scale" in name.rpartition(".")[2]


def _is_on_hub(source: Checkpoint, path: Path) -> bool:
    return source.commit is not None and is_remote(source, str(path.relative_to(source.root)))


def _spans(tensors: Iterable[tuple[str, StoredTensor]]) -> Iterator[_Neighbours]:
    span, end = list[tuple[str, StoredTensor]](), 0
    for name, tensor in sorted(tensors, key=lambda item: item[1].offset):
        if span and (tensor.offset - end > _GAP_BYTES or end - span[0][1].offset > _SPAN_BYTES):
            yield span
            span = []
        span.append((name, tensor))
        end = tensor.offset + tensor.nbytes
    if span:
        yield span


def _examine(source: Checkpoint, span: _Neighbours) -> list[tuple[str, bool, float | None]]:
    """Each tensor's name, whether it is sound, and its value if it is one scale."""
    path, start = span[0][1].path, span[0][1].offset
    size = max(tensor.offset + tensor.nbytes for _, tensor in span) - start
    if _is_on_hub(source, path):
        data = read_range(source, path.relative_to(source.root).as_posix(), start, size)[0]
    else:
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(size)
    if len(data) < size:
        raise CheckpointError(f"{path} ends early; {DOWNLOAD_AGAIN}")
    found: list[tuple[str, bool, float | None]] = []
    for name, tensor in span:
        raw = np.frombuffer(data, np.uint8, tensor.nbytes, tensor.offset - start)
        if tensor.dtype == torch.float8_e4m3fn:
            found.append((name, bool(raw.max() < _E4M3_NAN), None))
        elif len(numbers := _floats(raw, tensor.dtype)) == 1 and _is_scale(name):
            found.append((name, 0 < float(numbers[0]) < math.inf, float(numbers[0])))
        else:
            found.append((name, bool(np.isfinite(numbers).all()), None))
    return found


def _floats(raw: NDArray[np.uint8], dtype: torch.dtype) -> NDArray[np.floating]:
    if dtype == torch.bfloat16:
        return (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return raw.view("<f4" if dtype == torch.float32 else "<f2")
