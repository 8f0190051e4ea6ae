"""What the cuda back end needs for its weights and its buffers. It imports no Triton.

The `engine` stage of `python -m benchmarks gpu` sets these estimates beside a card's peak.
"""

from leadout.backends import paging
from leadout.backends.cuda.sizes import STEP, ggml_step_bytes, padded
from leadout.backends.memory import LayerShape, RoundShape
from leadout.backends.transfers import PINNED_PIECE_BYTES
from leadout.checkpoints.stored import StoredMatrix
from leadout.quant.formats import KEPT_FORMATS

# A chunk reads every expert, which is what limits a GPU.
PREFILL_CHUNKS: tuple[int, ...] = (8192, 2048, 512)
# Slow experts are in pinned slabs of up to this size.
SLAB_BYTES = 512 * 2**20
# A prefill brings them to the card through buffers of up to this size.
STAGING_BUFFERS, _STAGING_BYTES = 2, 96 * 2**20
# The CUDA context, the kernels and the pool of captured graphs.
RUNTIME_BYTES = 1280 * 2**20
# The buffers that weights were read into, which PyTorch keeps pinned.
HOST_BYTES = 8 * PINNED_PIECE_BYTES
FAST_8_BIT_CACHE = True
CONTEXT_COPY_BYTES = 0
token_bytes = paging.token_bytes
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


def staging_bytes(layer_bytes: int, expert_bytes: int) -> int:
    """Of each buffer. Even a small layer takes several turns, or nothing would overlap."""
    return max(min(_STAGING_BYTES, layer_bytes // 4), expert_bytes)


def round_bytes(shape: RoundShape) -> int:
    return RUNTIME_BYTES + 2 * shape.rows * shape.tapped + workspace_bytes(shape)


def workspace_bytes(shape: RoundShape) -> int:
    """The temporaries of a round. Logits and a drafter's context come after the layers."""
    hidden = padded(shape.hidden)
    layers = max(_layer_bytes(layer, hidden, shape.w4a4) for layer in shape.layers)
    context = max(_context_bytes(layer, hidden) for layer in shape.layers) if shape.tapped else 0
    logits = _LOGIT_BYTES * shape.logit_rows * padded(shape.vocab_size)
    return 4 * shape.rows * hidden + max(shape.rows * layers, shape.rows * context + logits)


def _layer_bytes(layer: LayerShape, hidden: int, w4a4: bool) -> int:
    """A row's normed input, the FP32 sums of its output, and the larger half's temporaries."""
    queries, keys, gates, convolved = map(padded, layer.mixer)
    mixer = 6 * queries + 8 * keys + 8 * gates
    if convolved:  # a twentieth more covers the decays, the strengths and the replayed rows
        mixer = (8 * convolved + 10 * gates) * 21 // 20
    mlps = 2 * padded(layer.shared_inner)
    if experts := layer.experts:
        inner = padded(experts.inner)
        each = 2 * (inner + hidden) + 8 + (hidden + 5 * inner if w4a4 else 0)
        mlps += experts.top_k * each + 8 * padded(experts.count)
    return 6 * hidden + max(mixer, mlps)


def _context_bytes(layer: LayerShape, hidden: int) -> int:
    """A row's fused features in three forms, and its projections for one layer of a drafter."""
    return 12 * hidden + 8 * padded(layer.mixer.keys) + 4 * padded(layer.mixer.gates)
