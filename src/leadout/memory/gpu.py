"""What the cuda back end needs besides its weights and its cache, from the shapes of its buffers.

None of this has been measured on a GPU.
"""

from leadout.backends.transfers import PINNED_PIECE_BYTES
from leadout.models.layout import DrafterLayout, LayerLayout, ModelLayout

# The CUDA context, the kernels and the pool of captured graphs.
RUNTIME_BYTES = 1280 * 2**20
# In the host's memory: the buffers that weights were read into, which PyTorch keeps pinned.
PINNED_BYTES = 8 * PINNED_PIECE_BYTES
# PyTorch's allocator keeps the blocks of one size while it hands out another.
_ALLOCATOR_FACTOR = 2
# The target's and the drafter's logits, and three rows of scratch memory to pick from each.
_LOGIT_BYTES = 20


def round_bytes(
    layout: ModelLayout, drafter: DrafterLayout | None, *, rows: int, logit_rows: int, w4a4: bool
) -> int:
    hidden = layout.hidden_size
    layers = [*layout.layers, *(drafter.layers if drafter else ())]
    row = 8 * hidden + max(_row_bytes(layer, hidden, w4a4) for layer in layers)
    row += 6 * drafter.fuse.shape[1] if drafter else 0
    logits = _LOGIT_BYTES * logit_rows * layout.vocab_size
    return RUNTIME_BYTES + _ALLOCATOR_FACTOR * rows * row + logits


def _row_bytes(layer: LayerLayout, hidden: int, w4a4: bool) -> int:
    """A row's temporaries in the larger half of a layer."""
    weights = layer.attention
    gates = weights.gate.shape[0] if weights.gate else 0
    attention = 4 * (2 * weights.query.shape[0] + 2 * weights.key.shape[0] + gates)
    mlps = 2 * layer.shared.gate.shape[0] if layer.shared else 0
    if layer.experts:
        inner = layer.experts.mlps[0].gate.shape[0]
        each = 2 * (inner + hidden) + (hidden + 5 * inner if w4a4 else 0)
        mlps += layer.experts.routing.top_k * each + 8 * len(layer.experts.mlps)
    return 6 * hidden + max(attention, mlps)
