# mypy: ignore-errors
"""DFlash2's causal convolution over the rows of a span."""

import triton
import triton.language as tl

from leadout.backends.cuda.kernels.attention import find_span

BLOCK = tl.constexpr(512)


@triton.jit(do_not_specialize=["kernel_stride", "groups", "sequences"])
def convolve(
    rows,
    less,  # None, and then `onto` is None too
    onto,
    base,  # [TAPS, WIDTH]
    kernels,  # each row's are [2, TAPS, groups]
    kernel_stride,
    groups,
    spans,
    sequences,
    out,
    SIDE: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _, first_row, _, _, _ = find_span(spans, sequences, row, 1, False)
    inside, places = columns < WIDTH, row.to(tl.int64) * WIDTH + columns
    kernels += row.to(tl.int64) * kernel_stride + SIDE * TAPS * groups
    sums = tl.full((BLOCK,), 0, tl.float32)
    if onto is not None:
        sums = tl.load(onto + places, inside, 0.0)
    for tap in tl.static_range(TAPS):
        reaches = columns < tl.where(row - tap >= first_row, WIDTH, 0)
        values = tl.load(rows + places - tap * WIDTH, reaches, 0.0)
        if less is not None:
            values -= tl.load(less + places - tap * WIDTH, reaches, 0.0)
        own = tl.load(kernels + tap * groups + columns // (WIDTH // groups), inside, 0.0)
        sums += (tl.load(base + tap * WIDTH + columns, inside, 0.0) + own) * values
    tl.store(out + places, sums, inside)
