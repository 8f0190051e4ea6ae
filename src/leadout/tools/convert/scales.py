"""The scales that depend on activations: which are missing, and taking them from elsewhere."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.safetensors.remote import is_remote, read_range
from leadout.checkpoints.stored import read_scale
from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError
from leadout.models.describe import describe_model
from leadout.models.layout import LayerLayout, ModelLayout
from leadout.tools.convert.patterns import ranges
from leadout.tools.convert.selection import Selection, experts_of, parent_of
from leadout.tools.convert.shards import Bytes, Entry, bytes_of

log = logging.getLogger(__name__)

# Scales that lie closer than this are fetched in one request.
_GAP_BYTES = 2**16


@dataclass(frozen=True)
class Wanted:
    # Experts that get a scale for their inputs.
    inputs: Selection
    # Layers that get scales for an FP8 cache.
    caches: Mapping[int, LayerLayout]

    def names(self) -> list[str]:
        modules = (module for layer in self.inputs.values() for e in layer for module, _ in e)
        caches = (name for layer in self.caches.values() for name in cache_scale_names(layer))
        return [*map(input_scale_name, modules), *caches]


@dataclass(frozen=True)
class Scales:
    wanted: Wanted
    # By tensor name. It is called when their file is written, so a resumed run may never need it.
    values: Callable[[], Mapping[str, float]]

    def entries(self) -> list[Entry]:
        return [Entry(name, torch.float32, (1,)) for name in self.wanted.names()]

    def data(self) -> Iterator[tuple[str, Bytes]]:
        return ((name, bytes_of(torch.tensor(value))) for name, value in self.values().items())


def input_scale_name(module: str) -> str:
    return f"{module}.input_global_scale"


def cache_scale_names(layer: LayerLayout) -> tuple[str, str]:
    module = parent_of(layer.attention.output)
    return f"{module}.k_scale", f"{module}.v_scale"


def borrow(
    source: Checkpoint, layout: ModelLayout, wanted: Wanted, lender: Checkpoint
) -> tuple[Wanted, dict[str, float]]:
    """What `lender` has of the wanted scales. Of a Hub repository, only they are downloaded."""
    theirs = describe_model(lender, lender.peek_headers())
    if _shapes(theirs) != _shapes(layout):
        raise CheckpointError(
            f"{lender} has other layers or sizes than {source}, so its scales are of no use; "
            "give another revision of the same model"
        )
    if _rotation(lender) != _rotation(source):
        raise CheckpointError(
            f"{lender} and {source} are not rotated alike (see transform_config), so their "
            "activations have other ranges; use another revision, or --calibration-text"
        )
    their_experts = experts_of(theirs)
    inputs = {
        input_scale_name(module): matrix
        for layer, experts in wanted.inputs.items()
        for expert, other in zip(experts, their_experts[layer], strict=True)
        for (module, _), matrix in zip(expert, other.stored, strict=True)
    }
    stored = {name: matrix.input_scale for name, matrix in inputs.items() if matrix.input_scale}
    if lacking := [name for name in inputs if name not in stored]:
        raise CheckpointError(
            f"{lender} lacks {len(lacking)} of the activation scales, such as {lacking[0]}; "
            "use a revision in which these layers are NVFP4 with scales, or --calibration-text"
        )
    caches, gains = {}, {}
    for index, layer in wanted.caches.items():
        if pair := (attention := theirs.layers[index].attention).cache_scales:
            names, caches[index] = cache_scale_names(layer), layer
            stored.update(zip(names, pair, strict=True))
            # YaRN multiplies the keys by an amplitude, and revisions differ in it.
            gain = layer.attention.settings.rotary.amplitude / attention.settings.rotary.amplitude
            gains[names[0]] = max(gain, 1)
    if not stored or 0 < len(caches) < len(wanted.caches):
        raise CheckpointError(
            f"{lender} has no KV scales for layer {ranges(wanted.caches.keys() - caches.keys())}; "
            "use another revision, or --calibration-text"
        )
    if (most := max(gains.values(), default=1)) > 1.001:
        log.info("Key scales grow by up to %.1f%%, as YaRN's amplitude has.", 100 * (most - 1))
    values = _read_scales(lender, stored)
    for name, matrix in inputs.items():
        values[name] = values[name] if matrix.global_scale_divides else 1 / values[name]
    for name, gain in gains.items():
        values[name] *= gain
    return replace(wanted, caches=caches), values


def _shapes(layout: ModelLayout) -> object:
    experts = experts_of(layout)
    return (
        layout.model_type,
        [(layer.attention.query.shape, layer.attention.key.shape) for layer in layout.layers],
        {layer: (len(found), found[0].stored.up.shape) for layer, found in experts.items()},
    )


def _rotation(source: Checkpoint) -> object:
    transform = source.config().section("quantization_config").section("transform_config")
    return transform.section("config_groups").values


def _read_scales(lender: Checkpoint, stored: Mapping[str, StoredTensor]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        fetched: dict[str, StoredTensor] = {}
        for number, run in enumerate(_runs(stored.values())):
            name, start = run[0].path.relative_to(lender.folder).as_posix(), run[0].offset
            if is_remote(lender, name):
                part = Path(scratch, f"{run[0].path.name}.{number}")
                size = run[-1].offset + run[-1].nbytes - start
                part.write_bytes(read_range(lender, name, start, size)[0])
                fetched |= {t.name: replace(t, path=part, offset=t.offset - start) for t in run}
        return {name: read_scale(fetched.get(t.name, t)) for name, t in stored.items()}


def _runs(tensors: Iterable[StoredTensor]) -> Sequence[Sequence[StoredTensor]]:
    runs: list[list[StoredTensor]] = []
    for tensor in sorted(tensors, key=lambda tensor: (tensor.path, tensor.offset)):
        last = runs[-1][-1] if runs else None
        if last and last.path == tensor.path and tensor.offset - last.offset < _GAP_BYTES:
            runs[-1].append(tensor)
        else:
            runs.append([tensor])
    return runs
