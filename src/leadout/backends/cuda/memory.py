"""What the cuda back end needs for its weights and its buffers. It imports no Triton.

The `engine` stage of `python -m benchmarks gpu` sets these estimates beside a card's peak.
On an H100 with a drafter, the workspaces and CUDA itself took 2.7 GB where these allow 4.2.
"""

from leadout.backends import paging
from leadout.backends.cuda.sizes import STEP, ggml_step_bytes, padded
from leadout.backends.memory import LayerShape, RoundShape
from leadout.backends.transfers import PINNED_PIECE_BYTES
from leadout.checkpoints.stored import StoredMatrix
from leadout.quant.formats import KEPT_FORMATS

# A chunk reads every expert, which is what limits a GPU.
PREFILL_CHUNKS: tuple[int, ...] = (8192, 2048, 512)
# Slow experts are in pinned slabs of up to this size, and a prefill brings so many bytes at a time.
SLAB_BYTES = STAGING_BYTES = 512 * 2**20
# The CUDA context, the kernels and the pool of captured graphs.
RUNTIME_BYTES = 1280 * 2**20
# The buffers that weights were read into, which PyTorch keeps pinned.
HOST_BYTES = 8 * PINNED_PIECE_BYTES
FAST_8_BIT_CACHE = True
CONTEXT_COPY_BYTES = 0
token_bytes = paging.token_bytes
# PyTorch's allocator keeps the blocks of one size while it hands out another.
_ALLOCATOR_FACTOR = 2
# The target's and the drafter's logits, and three rows of scratch memory to pick from each.
_LOGIT_BYTES = 20


def matrix_bytes(matrix: StoredMatrix, target: str | None, shares: int) -> int:
    outputs, inputs = matrix.shape
    size = matrix.loaded_bytes(target)
    if format := KEPT_FORMATS.get(target or matrix.type_name):
        size = outputs * inputs * ggml_step_bytes(format) // STEP
        if inputs // shares % format.stored_weights:
            size = format.widened_bytes(outputs * inputs)
    return size * padded(outputs) * padded(inputs) // (outputs * inputs)


def slow_bytes(expert_bytes: int, fast_bytes: int) -> int:
    """Each slab may end in less than an expert, and the last may be nearly empty."""
    slow = expert_bytes - fast_bytes
    return HOST_BYTES + slow + slow // 32 + min(SLAB_BYTES, 2 * slow)


def round_bytes(shape: RoundShape) -> int:
    row = max(_row_bytes(layer, shape.hidden, shape.w4a4) for layer in shape.layers)
    row += 8 * shape.hidden + 6 * shape.tapped
    logits = _LOGIT_BYTES * shape.logit_rows * shape.vocab_size
    return RUNTIME_BYTES + _ALLOCATOR_FACTOR * shape.rows * row + logits


def _row_bytes(layer: LayerShape, hidden: int, w4a4: bool) -> int:
    """A row's temporaries in the larger half of a layer."""
    attention = 4 * (2 * layer.mixer.queries + 2 * layer.mixer.keys + layer.mixer.gates)
    mlps = 2 * layer.shared_inner
    if experts := layer.experts:
        each = 2 * (experts.inner + hidden) + (hidden + 5 * experts.inner if w4a4 else 0)
        mlps += experts.top_k * each + 8 * experts.count
    return 6 * hidden + max(attention, mlps)
