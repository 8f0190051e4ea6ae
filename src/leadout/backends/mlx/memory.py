"""What the mlx back end needs for its weights and its buffers.

None of this has been measured on a Mac.
"""

import torch

from leadout.backends.memory import LayerShape, RoundShape
from leadout.backends.mlx.formats import FORMS, cache_form
from leadout.checkpoints.safetensors.affine import MlxAffine, StoredAffine
from leadout.checkpoints.stored import StoredMatrix

# MLX keeps freed buffers for reuse, up to this size.
SPARE_BYTES = 2**30
# Metal holds a buffer until the command buffer that read it has ended, so layers overlap.
_LAYERS_IN_FLIGHT = 2
# A row of logits, and the FP32 copies that picking from it sorts, sums and draws noise for.
_LOGIT_BYTES = 32
# All the requests draft in one pass, each up to a block of the published drafters.
_DRAFT_BLOCK = 16


class MlxMemory:
    """A `MemoryModel`. Floats have 2 bytes under Metal, and 4 on MLX's CPU device."""

    PREFILL_CHUNKS: tuple[int, ...] = (2048, 512)
    HOST_BYTES = 0
    # MLX's fused attention reads floats alone.
    FAST_8_BIT_CACHE = False

    def __init__(self, float_bytes: int) -> None:
        self._float_bytes = float_bytes
        # A prefill joins and widens the keys and the values.
        self.CONTEXT_COPY_BYTES = _LAYERS_IN_FLIGHT * 2 * float_bytes

    def matrix_bytes(self, matrix: StoredMatrix, target: str | None, shares: int) -> int:
        weights, name = matrix.shape[0] * matrix.shape[1], target or matrix.type_name
        form = FORMS.get(name)
        if form and isinstance(matrix, StoredAffine) and not matrix.is_widened:
            is_exact = isinstance(matrix, MlxAffine) and matrix.scales.dtype == torch.bfloat16
            return form.nbytes(weights, self._float_bytes if is_exact else 4)
        return form.nbytes(weights, self._float_bytes) if form else weights * self._float_bytes

    def token_bytes(self, dtype: torch.dtype, head_dim: int) -> int:
        if dtype.itemsize > 1:
            return 2 * head_dim * self._float_bytes
        return 2 * cache_form(dtype == torch.int8, head_dim).nbytes(head_dim, self._float_bytes)

    def round_bytes(self, shape: RoundShape) -> int:
        layer = shape.rows * max(self._row_bytes(each, shape.hidden) for each in shape.layers)
        streams = 4 * shape.rows * (2 * shape.hidden + 2 * shape.tapped)
        drafted = _DRAFT_BLOCK * shape.requests if shape.tapped else 0
        logits = _LOGIT_BYTES * max(shape.logit_rows, drafted) * shape.vocab_size
        return SPARE_BYTES + _LAYERS_IN_FLIGHT * layer + streams + logits

    def _row_bytes(self, layer: LayerShape, hidden: int) -> int:
        """A row's temporaries in the larger half of a layer."""
        queries, keys, gates, convolved = layer.mixer
        # A delta net's are FP32.
        mixer = 10 * convolved + 6 * gates if convolved else 6 * queries + 12 * keys + gates
        mlps = 3 * layer.shared_inner + 6 * hidden
        if experts := layer.experts:
            mlps += experts.top_k * 3 * (hidden + experts.inner)
        return self._float_bytes * max(mixer, mlps)
