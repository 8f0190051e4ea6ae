# mypy: ignore-errors
"""W4A4 products on Blackwell's FP4 tensor cores, from the same weights that decoding reads."""

import triton
import triton.language as tl

from leadout.backends.cuda.kernels.dequantize import NVFP4_GAIN, by_output, load_step
from leadout.backends.cuda.kernels.numbers import (
    INTERPRETED,
    STEP,
    as_float,
    device_function,
    dot,
    join4,
    narrow,
    widen,
)
from leadout.backends.cuda.kernels.product import find_tile, swiglu, weights_of


@device_function
def _values(codes, scales):
    nibbles = tl.join(codes & 15, codes >> 4).to(tl.int32)
    values = as_float((nibbles & 7) << 22 | (nibbles & 8) << 28) * 2.0**126
    blocks = tl.reshape(values, (codes.shape[0], STEP // 16, 16)) * widen(scales)[:, :, None]
    return tl.reshape(blocks, (codes.shape[0], STEP))


@device_function
def _fp4_dot(left, left_scales, right, right_scales, total):
    if INTERPRETED:  # which would take E4M3 scales for powers of two
        others = tl.trans(_values(tl.trans(right), right_scales))
        result = dot(_values(left, left_scales), others, total)
    else:
        result = tl.dot_scaled(left, left_scales, "e2m1", right, right_scales, "e2m1", total)
    return result


@triton.jit(do_not_specialize=["rows", "panels", "experts", "steps"])
def fp4_product(
    codes,  # uint8 [rows or choices, steps * STEP / 2]
    scales,
    steps,
    matrix,  # with its scales as E4M3
    input_scales,
    out,
    out_width,
    groups,
    rows,
    panels,
    experts,
    scale,
    GATED: tl.constexpr,  # whether `out` holds gates, and this is the up projection
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    expert, panel, columns, members, present = find_tile(
        tl.program_id(0), groups, rows, panels, experts, OUTPUTS, ROWS, EXPERTS
    )
    if expert >= experts:
        return
    own = weights_of(matrix, groups, expert)
    starts = tl.where(present, members, 0).to(tl.int64) * steps
    total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    for step in range(steps):
        words = by_output(load_step(own[0], panel, steps, step, OUTPUTS, STEP // 8))
        fields = join4(
            words.to(tl.uint8),
            (words >> 8).to(tl.uint8),
            (words >> 16).to(tl.uint8),
            (words >> 24).to(tl.uint8),
        )
        here = starts + step
        total = _fp4_dot(
            tl.reshape(fields, (OUTPUTS, STEP // 2)),
            load_step(own[1], panel, steps, step, OUTPUTS, STEP // 16),
            tl.load(codes + here[None, :] * (STEP // 2) + tl.arange(0, STEP // 2)[:, None]),
            tl.load(scales + here[:, None] * (STEP // 16) + tl.arange(0, STEP // 16)[None, :]),
            total,
        )
    factor = tl.load(matrix.factors + expert * panels + panel)
    total *= factor * scale / (NVFP4_GAIN * tl.load(input_scales + expert))
    places = out + members.to(tl.int64)[None, :] * out_width + columns[:, None]
    if GATED:
        total = swiglu(widen(tl.load(places, present[None, :], 0.0)), total)
    tl.store(places, narrow(total, out.dtype.element_ty), present[None, :])
