# mypy: ignore-errors
"""Turning one step of ggml's types or of affine codes into BF16.

`ggml_tiles.py` describes the layout.
Every value here is [outputs, 4 lanes], and each type first becomes eight words of unsigned bytes.
Triton decodes in the tensor cores' layout only if all that goes in is a constant, or a tensor that
is loaded in the loop. So even shifts that depend on the lane, and the grid's address, are loaded.
"""

import triton.language as tl

from leadout.backends.cuda.kernels.numbers import (
    INTERPRETED,
    PANEL,
    STEP,
    as_float,
    device_function,
    join4,
    narrow,
    permute_bytes,
)

_LANES = tl.constexpr(4 * PANEL.value)  # of a tile


@device_function
def _levels(nibbles, CODING: tl.constexpr):
    """Of the lowest four."""
    zeros, within = tl.full(nibbles.shape, 0, tl.int32), nibbles & 0x7777
    first = permute_bytes(zeros + CODING[11], zeros + CODING[12], within)
    second = permute_bytes(zeros + CODING[13], zeros + CODING[14], within)
    return permute_bytes(first, second, ((nibbles >> 1) & 0x4444) | 0x3210)


@device_function
def _grid_entry(grid, index, WEIGHTS: tl.constexpr):
    """Its first and last word. Triton would pass a load of its own through shared memory."""
    places = grid + index.to(tl.int64) * WEIGHTS
    if INTERPRETED:
        places = places.to(tl.pointer_type(tl.int32))
        first, last = tl.load(places), tl.load(places + (WEIGHTS // 4 - 1))
    elif WEIGHTS == 4:
        first = tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];", "=r,l", [places], tl.int32, True, 1
        )
        last = first
    else:
        first, last = tl.inline_asm_elementwise(
            "ld.global.nc.v2.b32 {$0, $1}, [$2];",
            "=r,=r,l",
            [places],
            (tl.int32, tl.int32),
            True,
            1,
        )
    return first, last


@device_function
def _signed(magnitudes, signs):
    negative = signs & 0x01010101
    return (magnitudes ^ (negative * 255)) + negative


@device_function
def _grid_eight(grid, words, signs, high, EIGHT: tl.constexpr, CODING: tl.constexpr):
    HIGH_BITS: tl.constexpr = CODING[5] - 8
    FIRST: tl.constexpr = EIGHT * 8 // CODING[7]
    low, high = words[FIRST // 4] >> (FIRST % 4 * 8), (high << 8) >> (FIRST * HIGH_BITS)
    MASK: tl.constexpr = (2**HIGH_BITS - 1) << 8
    first, second = _grid_entry(grid, (low & 0xFF) | (high & MASK), CODING[7])
    if CODING[7] == 4:
        second, _ = _grid_entry(grid, ((low >> 8) & 0xFF) | ((high >> HIGH_BITS) & MASK), 4)
    return _signed(first, signs >> EIGHT), _signed(second, signs >> (EIGHT + 4))


@device_function
def _plane(words, FIRST: tl.constexpr, FOUR: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr):
    word = words[FIRST + FOUR * BITS // 8]
    LEFT: tl.constexpr = TO - FOUR * BITS % 8
    return (word << LEFT if LEFT >= 0 else word >> -LEFT) & (((2**BITS - 1) << TO) * 0x01010101)


@device_function
def _four(words, FOUR: tl.constexpr, CODING: tl.constexpr):
    LOW_BITS: tl.constexpr = 4 if CODING[5] >= 4 else 2
    if CODING[7]:
        codes = _levels(words[FOUR // 2] >> (FOUR % 2 * 16), CODING)
    elif CODING[5] == 8:
        codes = words[FOUR]
    else:
        codes = _plane(words, 0, FOUR, LOW_BITS, 0)
        if CODING[5] > LOW_BITS:
            codes |= _plane(words, LOW_BITS, FOUR, CODING[5] - LOW_BITS, LOW_BITS)
    return codes


@device_function
def _narrow_load(starts, index, BYTES: tl.constexpr, table, low_bits):
    """In the lowest bits, since only whole words are fetched ahead. `low_bits` are the index's."""
    word = tl.load(starts + index * BYTES // 4)
    return word if BYTES == 4 else word >> tl.load(table + low_bits * BYTES % 4)


@device_function
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@device_function
def _detail(details, INDEX: tl.constexpr, CODING: tl.constexpr):
    """A step, or after the steps a minimum."""
    if CODING[7] > 1:
        number = ((details >> (4 * INDEX)) & 15) * 2 + 1
    elif CODING[4]:
        BITS: tl.constexpr = CODING[1] // 4
        number = (details >> (BITS * INDEX)) & (2**BITS - 1)
    else:
        number = (details << (24 - 8 * INDEX)) >> 24
    return number.to(tl.float32)


@device_function
def _scale_and_base(factors, details, PART: tl.constexpr, CODING: tl.constexpr):
    """Of the first or second 16 inputs, for codes that are read as 256 more than they are."""
    STEPS: tl.constexpr = 32 // CODING[1]
    scale = as_float((factors & 0xFF) << 23) if CODING[0] == "mxfp4" else _half(factors)
    if CODING[8]:
        scale *= _detail(details, PART % STEPS, CODING)
    base = scale * (-384.0 if CODING[7] else -256.0 - CODING[6])
    if CODING[4] and CODING[8]:
        base += _half(factors >> 16) * _detail(details, STEPS + PART % STEPS, CODING)
    elif CODING[0] == "zero point":
        base += _half(factors >> 16) * scale
    elif CODING[4]:
        base += _half(factors >> 16)
    return scale, base


@device_function
def _weight(codes, INDEX: tl.constexpr, scale, base):
    LEFT: tl.constexpr = 15 - 8 * INDEX
    moved = codes << LEFT if LEFT >= 0 else codes >> -LEFT
    return narrow(tl.fma(as_float((moved & 0x7F8000) | 0x43800000), scale, base), tl.bfloat16)


@device_function
def _weights(codes, scale, base):
    return join4(
        _weight(codes, 0, scale, base),
        _weight(codes, 1, scale, base),
        _weight(codes, 2, scale, base),
        _weight(codes, 3, scale, base),
    )


@device_function
def _eight(grid, words, signs, factors, details, EIGHT: tl.constexpr, CODING: tl.constexpr):
    """The weights of inputs 8 * EIGHT and on: [outputs, lanes, 2, 2, which four]."""
    if CODING[7] > 1:
        high = details >> (4 * 32 // CODING[1])
        first, second = _grid_eight(grid, words, signs, high, EIGHT, CODING)
    else:
        first, second = _four(words, 2 * EIGHT, CODING), _four(words, 2 * EIGHT + 1, CODING)
    scale, base = _scale_and_base(factors, details, EIGHT // 2, CODING)
    return tl.join(_weights(first, scale, base), _weights(second, scale, base))


@device_function
def decode_ggml(codes, table, panel, steps, step, CODING: tl.constexpr, OUTPUTS: tl.constexpr):
    """[OUTPUTS, STEP], with the inputs in the order of `input_order`.

    After the five items that every CODING has come the bits of a code (5), its bias (6), the
    weights in an entry of the codebook if there is one (7), whether a block is 256 long (8), the
    bytes of details (9), whether signs have even parity (10), four words of levels, and how
    many lanes have the same details (15).
    """
    COUNT: tl.constexpr = 8 // CODING[7] + 1 if CODING[7] > 1 else CODING[5]
    FACTORS_AT: tl.constexpr = _LANES * COUNT + _LANES // CODING[15] * CODING[9] // 4
    FACTOR_BYTES: tl.constexpr = 4 if CODING[4] else 2
    TILE: tl.constexpr = FACTORS_AT + (PANEL // 2 * FACTOR_BYTES // 4 if CODING[8] else 0)
    outputs, quad = tl.arange(0, OUTPUTS)[:, None], tl.arange(0, 4)[None, :]
    lanes = outputs % PANEL * 4 + quad
    table += step >> 31  # 0, which keeps its loads in the loop
    tile = codes + (panel.to(tl.int64) * steps + step) * TILE
    starts = tile + outputs // PANEL * steps * TILE
    words = ()
    for word in tl.static_range(COUNT):
        words += (tl.load(starts + word * _LANES + lanes),)
    signs = words[COUNT - 1]
    details = tl.full(lanes.shape, 0, tl.int32)
    if CODING[9]:
        details = _narrow_load(starts + COUNT * _LANES, lanes // CODING[15], CODING[9], table, quad)
    factors = details
    if CODING[8]:
        holder = starts + (outputs % PANEL // (PANEL // 2) - step % 2) * TILE + FACTORS_AT
        factors = _narrow_load(holder, outputs % (PANEL // 2), FACTOR_BYTES, table, outputs)
    if CODING[10]:
        parities = signs ^ (signs << 16)
        parities ^= parities << 8
        parities = (parities ^ (parities << 4)) & -0x10000000
        signs ^= parities
        details = (details << 4) | ((parities >> 28) & 15)
    grid = tl.load((table + 4).to(tl.pointer_type(tl.int64)) + quad)
    weights = join4(
        _eight(grid, words, signs, factors, details, 0, CODING),
        _eight(grid, words, signs, factors, details, 1, CODING),
        _eight(grid, words, signs, factors, details, 2, CODING),
        _eight(grid, words, signs, factors, details, 3, CODING),
    )
    RUN: tl.constexpr = CODING[2]
    runs = tl.reshape(tl.permute(weights, (0, 1, 5, 6, 4, 2, 3)), (OUTPUTS, 4, 32 // RUN, RUN))
    return tl.reshape(tl.permute(runs, (0, 2, 1, 3)), (OUTPUTS, STEP))
