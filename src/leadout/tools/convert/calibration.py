"""Activation and KV scales from the largest values that a text produces in the source model."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leadout.backends.interface import Backend
from leadout.backends.reference import ops
from leadout.checkpoints.stored import StoredMatrix, read_vector
from leadout.errors import CheckpointError
from leadout.models.layout import AttentionLayout, LayerLayout, MlpLayout, ModelLayout, NormLayout
from leadout.quant.formats import E2M1_VALUES, E4M3_MAX
from leadout.tools.convert.scales import Wanted, cache_scale_names, input_scale_name
from leadout.tools.convert.sweep import Progress, Sweep

# Other text will peak higher, and what exceeds a scale is clipped. E4M3 is a floating-point
# format, so this costs no precision except in the lowest of its 15 octaves.
HEADROOM = 2

_CHUNK_ROWS = 4096


@torch.inference_mode()
def calibrate(
    layout: ModelLayout,
    wanted: Wanted,
    sequences: Sequence[Sequence[int]],
    backend: Backend,
    progress: Progress,
) -> dict[str, float]:
    """A layer's experts share their scales, as they do in most of vLLM's kernels.

    An expert's own rows would be too few to show its range, and many experts get none.
    """
    sweep, scales = Sweep(layout, sequences, backend, progress), {}
    positions = torch.cat([torch.arange(len(tokens)) for tokens in sequences]).to(backend.device)
    # Views, which follow the sweep from layer to layer.
    views = (torch.split(rows, _CHUNK_ROWS) for rows in (sweep.hidden, positions))
    chunks = list(zip(*views, strict=True))
    last = max([*wanted.inputs, *wanted.caches])
    for index, layer in enumerate(layout.layers[: last + 1]):
        if index in wanted.caches:
            limits = _limits([_cache_peaks(layer.attention, *chunk) for chunk in chunks], index)
            for name, limit in zip(cache_scale_names(layer), limits, strict=True):
                scales[name] = limit / E4M3_MAX
        sweep.attend(layer)
        if experts := wanted.inputs.get(index):
            outer, inner = _limits([_input_peaks(layer, rows) for rows, _ in chunks], index)
            for expert in experts:
                for (module, _), limit in zip(expert, (outer, outer, inner), strict=True):
                    scales[input_scale_name(module)] = E4M3_MAX * E2M1_VALUES[-1] / limit
        if index < last:
            sweep.feed_forward(layer)
    return scales


def _limits(peaks_by_chunk: list[Tensor], layer: int) -> list[float]:
    peaks: list[float] = torch.stack(peaks_by_chunk).amax(0).tolist()
    if not all(map(math.isfinite, peaks)):
        raise CheckpointError(
            f"the activations of layer {layer} are not finite, so a weight up to there is damaged; "
            "download or export the checkpoint again"
        )
    # Any scale suits a layer that gives only zeros.
    return [HEADROOM * peak if peak > 1e-30 else 1.0 for peak in peaks]


def _cache_peaks(attention: AttentionLayout, hidden: Tensor, positions: Tensor) -> Tensor:
    normed = _normalize(hidden, attention.input_norm)
    keys = torch.unflatten(_project(normed, attention.key), 1, (-1, attention.settings.head_dim))
    keys = ops.rotate(_normalize(keys, attention.key_norm), positions, attention.settings.rotary)
    return torch.stack([keys.abs().max(), _project(normed, attention.value).abs().max()])


def _input_peaks(layer: LayerLayout, hidden: Tensor) -> Tensor:
    """Of what gate and up are given, and of what down is."""
    normed = _normalize(hidden, layer.mlp_norm)
    if experts := layer.experts:
        stored = experts.selection_bias
        bias = read_vector(stored).to(hidden.device) if stored else None
        chosen, _ = ops.route(_project(normed, experts.router), experts.routing, bias)
        inner = [
            _inner_peak(normed[(chosen == expert).any(1)], experts.mlps[expert])
            for expert in torch.unique(chosen).tolist()
        ]
    else:
        assert layer.shared
        inner = [_inner_peak(normed, layer.shared)]
    return torch.stack([normed.abs().max(), torch.stack(inner).max()])


def _inner_peak(rows: Tensor, mlp: MlpLayout) -> Tensor:
    return (torch.nn.functional.silu(_project(rows, mlp.gate)) * _project(rows, mlp.up)).abs().max()


def _project(rows: Tensor, matrix: StoredMatrix) -> Tensor:
    return rows @ matrix.read().copy_to(rows.device).dequantize().T


def _normalize(rows: Tensor, norm: NormLayout | None) -> Tensor:
    if norm is None:
        return rows
    return ops.normalize(rows, norm.read(lambda weight: read_vector(weight).to(rows.device)))
