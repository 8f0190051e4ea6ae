"""Upper estimates of what a server needs besides its weights, its cache and a round's buffers."""

from collections.abc import Iterable

import torch

from leadout.backends.cpu.memory import MAPPING_BYTES
from leadout.checkpoints.stored import StoredMatrix
from leadout.models.layout import DrafterLayout, ModelLayout

_HUGE_PAGE_BYTES = 2 * 2**20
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
    return -(-weight_bytes // MAPPING_BYTES) * _HUGE_PAGE_BYTES


def cache_rounding(layer_bytes: int | None) -> int:
    """So may each layer's cache. `None` is a size that is not known yet."""
    return _HUGE_PAGE_BYTES if layer_bytes is None else -layer_bytes % _HUGE_PAGE_BYTES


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
