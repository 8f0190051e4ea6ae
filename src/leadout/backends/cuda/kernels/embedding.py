# mypy: ignore-errors
"""Looking tokens up in a packed matrix, so that a tied head needs no second copy."""

import triton
import triton.language as tl

from leadout.backends.cuda.kernels.dequantize import decode_step, input_order
from leadout.backends.cuda.kernels.numbers import PANEL, STEP, widen
from leadout.backends.cuda.kernels.product import weights_of


@triton.jit
def embed(tokens, matrix, width, scale, out, CODING: tl.constexpr):
    """A program decodes one tile, and keeps its token's row."""
    row, step = tl.program_id(0), tl.program_id(1)
    token = tl.load(tokens + row).to(tl.int32)
    panel = token // PANEL
    own = weights_of(matrix, None, 0)
    weights = widen(decode_step(own, panel, tl.num_programs(1), step, CODING, PANEL, STEP))
    values = tl.sum(tl.where(tl.arange(0, PANEL)[:, None] == token % PANEL, weights, 0.0), 0)
    columns = input_order(step * STEP + tl.arange(0, STEP), CODING)
    values *= tl.load(matrix.factors + panel)
    tl.store(out + row.to(tl.int64) * width + columns, values * scale, columns < width)
