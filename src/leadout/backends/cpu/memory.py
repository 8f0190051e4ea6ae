"""What the cpu back end needs for its weights and its buffers."""

from collections.abc import Mapping

from leadout.backends import paging
from leadout.backends.memory import MAPPING_BYTES, LayerShape, RoundShape
from leadout.checkpoints.stored import StoredMatrix
from leadout.quant.formats import KEPT_FORMATS

# A CPU is limited by its arithmetic long before a chunk has repaid reading every expert.
PREFILL_CHUNKS: tuple[int, ...] = (512, 128)
HOST_BYTES = 0
FAST_8_BIT_CACHE = True
CONTEXT_COPY_BYTES = 0
token_bytes = paging.token_bytes
_FLOAT_BYTES = 4
# Of a weight whose block is cut by ranks, with its share of an FP32 scale and offset.
_AFFINE_BITS: Mapping[str, int] = {"int4": 6, "8bit": 12}


def matrix_bytes(matrix: StoredMatrix, target: str | None, shares: int) -> int:
    outputs, inputs = matrix.shape
    format = KEPT_FORMATS.get(target or matrix.type_name)
    if format and inputs // shares % format.stored_weights:
        return outputs * inputs * _AFFINE_BITS[format.precision] // 8
    return matrix.loaded_bytes(target)


def round_bytes(shape: RoundShape) -> int:
    hidden, rows, logit_rows = shape.hidden, shape.rows, shape.logit_rows
    temporaries = rows * max(_row_bytes(layer, hidden) for layer in shape.layers)
    if temporaries > MAPPING_BYTES:  # while it grows, the mapping before is still held
        temporaries *= 2
    values = (rows + 2 * logit_rows) * hidden
    values += logit_rows * (shape.vocab_size + shape.draft_vocab_size)
    if shape.tapped:
        # Taps are copied and staged, and up to a page of them waits for each request.
        values += (2 * rows + shape.requests * paging.PAGE_TOKENS) * shape.tapped
        values += 2 * rows * hidden
    return temporaries + values * _FLOAT_BYTES


def _row_bytes(layer: LayerShape, hidden: int) -> int:
    """A row's temporaries in the larger half of a layer."""
    queries, keys, gates, convolved = layer.mixer
    mixer = hidden + 3 * queries + 2 * keys + (convolved + 2 * gates if convolved else gates)
    mlps = _FLOAT_BYTES * (2 * hidden + layer.shared_inner)
    if experts := layer.experts:
        # Integer weights meet 8-bit inputs, with a scale for each block.
        sizes = (width * (2 if integer else _FLOAT_BYTES) for width, integer in experts.inputs)
        mlps += experts.top_k * sum(sizes)
    return max(_FLOAT_BYTES * mixer, mlps)
