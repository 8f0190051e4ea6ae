"""Upper estimates of what a server needs besides its weights, its cache and a round's buffers."""

from collections.abc import Iterable
from dataclasses import replace

from leadout.backends.description import Description
from leadout.backends.device_memory import DeviceMemory
from leadout.backends.memory import MAPPING_BYTES
from leadout.checkpoints.stored import StoredMatrix
from leadout.config.caches import DRAFT_MEMORY_BYTES, REQUEST_HEAD_ROWS, TOKEN_CACHE_BYTES
from leadout.config.replies import REPLY_PLANNED_BYTES
from leadout.loader import pytorch_size
from leadout.models.layout import DrafterLayout, ModelLayout

_HUGE_PAGE_BYTES = 2 * 2**20
# Leadout's modules and the HTTP server; `benchmarks memory-peak` checks these three.
_SERVER_BYTES = 48 * 2**20
_TOKEN_BYTES = 700
_TENSOR_BYTES = 500


def process_bytes(device: Description, vocab_size: int, tensor_count: int) -> int:
    """The program in the host's memory, with its tokenizer, tables and the drafter's texts."""
    usual = {"cpu": pytorch_size.CPU_BUILD, "cuda": pytorch_size.CUDA_BUILD}
    pytorch = usual[device.other_build] if device.other_build else pytorch_size.installed_size()
    tables = vocab_size * _TOKEN_BYTES + tensor_count * _TENSOR_BYTES
    caches = REPLY_PLANNED_BYTES + TOKEN_CACHE_BYTES + DRAFT_MEMORY_BYTES
    return pytorch.resident_bytes + _SERVER_BYTES + caches + tables


def drafter_host_bytes(target: ModelLayout, drafter: DrafterLayout | None, requests: int) -> int:
    """Its own tables, and the FP32 rows that each request adds to a cheap head."""
    if not drafter:
        return 0
    rows = requests * REQUEST_HEAD_ROWS if drafter.has_reduced_head(target.vocab_size) else 0
    return drafter.host_bytes + 4 * rows * target.hidden_size


def before_process(memory: DeviceMemory) -> DeviceMemory:
    """A plan counts PyTorch, so what it already holds must not be missing from the memory too."""
    if not memory.is_hosts or memory.available_bytes >= memory.total_bytes:
        return memory
    available = memory.available_bytes + pytorch_size.installed_size().private_bytes
    return replace(memory, available_bytes=min(available, memory.total_bytes))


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
    return max(
        layout.embedding.memory_bytes
        + layout.head.memory_bytes
        + held([layout.head])
        - weight_bytes,
        held(last.mixer.projections),
        held(last.shared or ()),
        held([drafter.fuse] if drafter else ()),
    )
