"""Upper estimates of what a server needs in the host's memory besides weights and cache."""

from collections.abc import Iterable

import torch

from leadout.backends.interface import PAGE_TOKENS
from leadout.checkpoints.catalog import StoredMatrix
from leadout.models.layout import DrafterLayout, LayerLayout, ModelLayout
from leadout.models.precision import Conversion

_FLOAT_BYTES = 4
_HUGE_PAGE_BYTES = 2 * 2**20
# The CPU back end hands out weights and temporaries from mappings of this size.
_MAPPING_BYTES = 256 * 2**20
# The interpreter, PyTorch and the HTTP server; benchmarks/memory_peak.py checks these three.
_PROCESS_BYTES = 256 * 2**20
_TOKEN_BYTES = 700
_TENSOR_BYTES = 500
# A build of PyTorch for GPUs maps their libraries whether or not it uses them.
_GPU_LIBRARY_BYTES = 512 * 2**20


def process_bytes(vocab_size: int, tensor_count: int) -> int:
    """The program in the host's memory, with its tokenizer and its table of tensors."""
    libraries = _GPU_LIBRARY_BYTES if torch.version.cuda or torch.version.hip else 0
    return _PROCESS_BYTES + libraries + vocab_size * _TOKEN_BYTES + tensor_count * _TENSOR_BYTES


def weight_rounding(weight_bytes: int) -> int:
    """Each mapping of weights may end in a huge page that is barely used."""
    return -(-weight_bytes // _MAPPING_BYTES) * _HUGE_PAGE_BYTES


def cache_rounding(layer_bytes: int | None) -> int:
    """So may each layer's cache. `None` is a size that is not known yet."""
    return _HUGE_PAGE_BYTES if layer_bytes is None else -layer_bytes % _HUGE_PAGE_BYTES


def round_bytes(
    layout: ModelLayout,
    conversion: Conversion,
    drafter: DrafterLayout | None,
    *,
    rows: int,
    logit_rows: int,
    requests: int,
) -> int:
    """The buffers of the largest round on the CPU."""
    hidden = layout.hidden_size
    layers = [*layout.layers, *(drafter.layers if drafter else ())]
    temporaries = rows * max(_row_bytes(layer, conversion, hidden) for layer in layers)
    if temporaries > _MAPPING_BYTES:  # while it grows, the mapping before is still held
        temporaries *= 2
    values = (rows + 2 * logit_rows) * hidden + logit_rows * layout.vocab_size
    if drafter:
        # Taps are copied and staged, and up to a page of them waits for each request.
        values += (2 * rows + requests * PAGE_TOKENS) * drafter.fuse.shape[1] + rows * hidden
        values += logit_rows * drafter.head.shape[0] if drafter.head else 0
    return temporaries + values * _FLOAT_BYTES


def loading_bytes(layout: ModelLayout, drafter: DrafterLayout | None, weight_bytes: int) -> int:
    """How far loading rises above the weights: a module is mapped and converted, then copied.

    Only the first and last modules matter. The room for the weights to come covers the others.
    """

    def held(module: Iterable[StoredMatrix]) -> int:
        return sum(matrix.memory_bytes for matrix in module) * 3 // 2

    last = (drafter or layout).layers[-1]
    attention = last.attention
    return max(
        layout.embedding.memory_bytes
        + layout.head.memory_bytes
        + held([layout.head])
        - weight_bytes,
        held([attention.query, attention.key, attention.value, attention.output]),
        held(last.shared or ()),
        held([drafter.fuse] if drafter else ()),
    )


def _row_bytes(layer: LayerLayout, conversion: Conversion, hidden: int) -> int:
    """A row's temporaries in the larger half of a layer."""
    attention = hidden + 3 * layer.attention.query.shape[0] + 2 * layer.attention.key.shape[0]
    mlps = _FLOAT_BYTES * (2 * hidden + (layer.shared.gate.shape[0] if layer.shared else 0))
    if layer.experts:
        mlp = layer.experts.mlps[0]
        # Gate and up share their inputs if they share a format.
        shared = mlp.gate.memory_bytes == mlp.up.memory_bytes
        readers = (mlp.gate, mlp.down) if shared else tuple(mlp)
        mlps += layer.experts.routing.top_k * sum(_input_bytes(m, conversion) for m in readers)
    return max(_FLOAT_BYTES * attention, mlps)


def _input_bytes(expert: StoredMatrix, conversion: Conversion) -> int:
    """Quantised weights other than FP8 meet 8-bit inputs, with a scale for each block."""
    coding = conversion.target(expert, "experts") or expert.coding
    return expert.shape[1] * (_FLOAT_BYTES if coding in (None, "fp8") else 2)
