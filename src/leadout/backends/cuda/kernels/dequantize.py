# mypy: ignore-errors
"""Turning one step of packed weights into BF16, in the registers that the tensor cores read.

`weights.py` describes the layout. All arithmetic is done word by word, and only then are the
fields joined: the compiler follows the joins backwards, and gives each thread just the words that
it needs. Codes become floats by moving bits, never through a table or an integer conversion.
"""

import triton
import triton.language as tl

from leadout.backends.cuda.kernels.ggml import decode_ggml
from leadout.backends.cuda.kernels.numbers import (
    INTERPRETED,
    PANEL,
    STEP,
    as_bits,
    as_float,
    device_function,
    e4m3_value,
    join4,
    narrow,
    permute_bytes,
)

# Decoded NVFP4 weights are too small by this factor.
NVFP4_GAIN = tl.constexpr(256.0)
# Adding them makes a multiplication out of the fused instruction, which is all that sm_8x has.
_MINUS_ZEROS = tl.constexpr(-0x7FFF8000)
# A kind of its own here: 8-bit codes with FP16 scales and no offsets, which are the default.
_PERMUTED = tl.constexpr("permuted")


@device_function
def _row_starts(tensor, panel, steps, step, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr):
    """The tensor's shape is [panels, steps, PANEL, WIDTH]."""
    outputs = tl.arange(0, OUTPUTS)[:, None]
    start = tensor + (panel.to(tl.int64) * steps + step) * (PANEL * WIDTH)
    return start + (outputs // PANEL * steps * PANEL + outputs % PANEL) * WIDTH


@device_function
def load_step(tensor, panel, steps, step, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr):
    starts = _row_starts(tensor, panel, steps, step, OUTPUTS, WIDTH)
    return tl.load(starts + tl.arange(0, WIDTH)[None, :])


@device_function
def by_output(words):
    """Undoes the order of lanes, giving [outputs, groups, 4]. It costs no instruction."""
    OUTPUTS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    lanes = tl.reshape(words, (OUTPUTS // 16, WORDS // 8, 8, 4, 2, 2))
    return tl.reshape(tl.permute(lanes, (0, 5, 2, 1, 4, 3)), (OUTPUTS, WORDS // 4, 4))


@device_function
def _by_group(values, GROUPS: tl.constexpr):
    """Repeats each column, giving [outputs, GROUPS, 1]."""
    for _ in tl.static_range(3):
        if values.shape[1] < GROUPS:
            values = tl.reshape(tl.join(values, values), (values.shape[0], 2 * values.shape[1]))
    return values[:, :, None]


@device_function
def _in_order(fields, FIELDS: tl.constexpr, RUN: tl.constexpr):
    """[outputs, groups, 4, ...] as [outputs, STEP]. A group's words take turns to give RUN."""
    OUTPUTS: tl.constexpr = fields.shape[0]
    runs = tl.reshape(fields, (OUTPUTS, STEP // (4 * FIELDS), 4, FIELDS // RUN, RUN))
    return tl.reshape(tl.permute(runs, (0, 1, 3, 2, 4)), (OUTPUTS, STEP))


@device_function
def multiply_pairs(left, right):
    """Each int32 holds two BF16 numbers."""
    if INTERPRETED:
        low = as_bits(as_float(left << 16) * as_float(right << 16))
        high = as_bits(as_float(left & -0x10000) * as_float(right & -0x10000))
        result = ((low >> 16) & 0xFFFF) | (high & -0x10000)  # our products are exact
    else:
        result = tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;",
            "=r,r,r,r",
            [left, right, _MINUS_ZEROS],
            tl.int32,
            True,
            1,
        )
    return result


@device_function
def _e2m1_pair(nibbles, SPREAD: tl.constexpr, scales):
    # The product copies a nibble to the sign and to the exponent's lowest bits, which makes its
    # value times 2**-126.
    pair = multiply_pairs((nibbles * SPREAD) & -0x7E3F7E40, scales)
    low, high = pair.to(tl.int16), (pair >> 16).to(tl.int16)
    return low.to(tl.bfloat16, bitcast=True), high.to(tl.bfloat16, bitcast=True)


@device_function
def _nvfp4_weights(words, scales, table, step, FOR_FP4: tl.constexpr):
    """Exact, since a code times its scale has six significant bits. `scales` holds two a group."""
    wide = scales.to(tl.int32)
    both = ((wide & 0x7F) << 4) | ((wide & 0x7F00) << 12)  # times 2**-120
    large = tl.full(both.shape, 0x7B007B00, tl.int32)  # 2**119, twice
    both = multiply_pairs(multiply_pairs(both, large), large)
    early = _by_group((both & 0xFFFF) | (both << 16), 4)
    late = _by_group((both & -0x10000) | ((both >> 16) & 0xFFFF), 4)
    if FOR_FP4:
        # Two lanes share a block. Which is loaded in the loop, for the reason that `ggml.py` gives.
        is_late = tl.load(table + (step >> 31) + tl.arange(0, 4)[None, :])
        early = tl.where(is_late[:, None, :] != 0, late, early)
        late = early
    a, b = _e2m1_pair(words & 0x000F000F, 0x1040, early)
    c, d = _e2m1_pair(words & 0x00F000F0, 0x0104, early)
    e, f = _e2m1_pair((words >> 8) & 0x000F000F, 0x1040, late)
    g, h = _e2m1_pair((words >> 8) & 0x00F000F0, 0x0104, late)
    return tl.join(join4(a, c, e, g), join4(b, d, f, h))


@device_function
def _field(words, INDEX: tl.constexpr, scales, bases, KIND: tl.constexpr):
    if KIND == "fp8":
        weights = e4m3_value(words << (24 - 8 * INDEX)) * scales
    elif KIND == _PERMUTED:
        # As the second byte of 2**15, an unsigned code is added to it.
        zeros = tl.full(words.shape, 0, tl.int32)
        codes = permute_bytes(zeros + 0x47000000, words, zeros + (0x3040 + 16 * INDEX))
        weights = tl.fma(as_float(codes), scales, bases)
    else:
        # An unsigned code at the top of a mantissa is the float 2**BITS + code.
        BITS: tl.constexpr = 4 if KIND == "int4" else 8
        LEFT: tl.constexpr = 23 - BITS - BITS * INDEX
        moved = words << LEFT if LEFT >= 0 else words >> -LEFT
        codes = as_float((moved & ((2**BITS - 1) << (23 - BITS))) | ((127 + BITS) << 23))
        weights = tl.fma(codes, scales, bases)
    return narrow(weights, tl.bfloat16)


@device_function
def _fields(words, FIRST: tl.constexpr, APART: tl.constexpr, scales, bases, KIND: tl.constexpr):
    return join4(
        _field(words, FIRST, scales, bases, KIND),
        _field(words, FIRST + APART, scales, bases, KIND),
        _field(words, FIRST + 2 * APART, scales, bases, KIND),
        _field(words, FIRST + 3 * APART, scales, bases, KIND),
    )


@triton.constexpr_function
def lane_span(coding):
    """How many consecutive inputs a lane holds. The tensor cores expect its run."""
    return 32 if len(coding) > 5 else 8 if coding[3] else coding[2]


@device_function
def input_order(columns, CODING: tl.constexpr):
    """The input that each column of decoded weights belongs to.

    Weights for W4A4 stay in the order of the FP4 cores, and ggml's in that of their blocks.
    """
    RUN: tl.constexpr = CODING[2]
    SPAN: tl.constexpr = lane_span(CODING)
    if SPAN > RUN:
        turn, lane = columns % (4 * SPAN) // (4 * RUN), columns // RUN % 4
        columns = columns // (4 * SPAN) * (4 * SPAN) + lane * SPAN + turn * RUN + columns % RUN
        columns = tl.max_contiguous(tl.multiple_of(columns, RUN), RUN)
    return columns


@device_function
def decode_step(
    matrix, panel, steps, step, CODING: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr
):
    """[OUTPUTS, DEPTH] from `weights_of`. Only BF16 can be taken in steps shorter than STEP.

    CODING is the kind, the block, a lane's run, whether it is for W4A4, and whether it has offsets.
    That of a ggml type goes on.
    """
    codes, block_scales, block_offsets, table = matrix
    KIND: tl.constexpr = CODING[0]
    FIELDS: tl.constexpr = 8 if KIND == "nvfp4" or KIND == "int4" else 4
    if KIND == "bf16":
        whole = step * DEPTH // STEP
        starts = _row_starts(codes, panel, steps, whole, OUTPUTS, STEP)
        weights = tl.load(starts + (step * DEPTH - whole * STEP) + tl.arange(0, DEPTH)[None, :])
    elif len(CODING) > 5:
        weights = decode_ggml(codes, table, panel, steps, step, CODING, OUTPUTS)
    else:
        words = by_output(load_step(codes, panel, steps, step, OUTPUTS, STEP // FIELDS))
        if KIND == "nvfp4":
            scales = load_step(block_scales, panel, steps, step, OUTPUTS, STEP // 32)
            fields = _nvfp4_weights(words, scales, table, step, CODING[3])
        else:
            BLOCKS: tl.constexpr = STEP // CODING[1]
            scales = load_step(block_scales, panel, steps, step, OUTPUTS, BLOCKS).to(tl.float32)
            # The larger bias is exact only if a scale has few bits, and no offset is added to it.
            QUICK: tl.constexpr = (
                KIND == "8bit" and block_scales.dtype.element_ty == tl.float16 and not CODING[4]
            )
            bases = scales * (-24.0 if KIND == "int4" else -(2.0**15 + 128) if QUICK else -384.0)
            if CODING[4]:
                offsets = load_step(block_offsets, panel, steps, step, OUTPUTS, BLOCKS)
                bases += offsets.to(tl.float32)
            scales, bases = _by_group(scales, words.shape[1]), _by_group(bases, words.shape[1])
            if KIND == "int4":
                even = _fields(words, 0, 1, scales, bases, KIND)
                fields = tl.join(even, _fields(words, 4, 1, scales, bases, KIND))
            else:
                fields = _fields(words, 0, 1, scales, bases, _PERMUTED if QUICK else KIND)
        weights = _in_order(fields, FIELDS, CODING[2])
    return weights
