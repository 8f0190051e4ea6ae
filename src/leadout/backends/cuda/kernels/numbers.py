# mypy: ignore-errors
"""Narrow floats, on a GPU and under Triton's interpreter.

The interpreter truncates when it narrows, has no BF16 arithmetic, and orders a sum by its shape.
All that the kernels do differently there is in this file, or stands in for assembly or FP4.
"""

import triton
import triton.language as tl

from leadout.backends.cuda import sizes

PANEL, STEP = tl.constexpr(sizes.PANEL), tl.constexpr(sizes.STEP)
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_E4M3_NAN = tl.constexpr(0x7F)

# The interpreter runs plain functions as they are, and many times faster than its own.
device_function = (lambda function: function) if INTERPRETED else triton.jit


@device_function
def as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@device_function
def as_bits(values):
    return values.to(tl.int32, bitcast=True)


@device_function
def join4(first, second, third, fourth):
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@device_function
def permute_bytes(low, high, selectors):
    """Byte i is the one of these eight that nibble i of `selectors` names."""
    if INTERPRETED:
        both, result = (high.to(tl.int64) << 32) | (low.to(tl.int64) & 0xFFFFFFFF), selectors * 0
        for i in tl.static_range(4):
            result |= ((both >> ((selectors >> 4 * i) & 7) * 8) & 0xFF).to(tl.int32) << 8 * i
    else:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, True, 1
        )
    return result


@device_function
def at_address(anchor, address):
    """A pointer of the anchor's type, known to be aligned. It ignores the lowest four bits."""
    PER_16_BYTES: tl.constexpr = 128 // anchor.dtype.element_ty.primitive_bitwidth
    return anchor + ((address - anchor.to(tl.int64)) >> 4) * PER_16_BYTES


@device_function
def e4m3_value(bits):
    """`bits` is int32, with the code in its top byte."""
    return as_float((bits >> 4) & -0x78100000) * 2.0**120


@device_function
def e4m3_code(values):
    """The nearest code, as int32. Sizes must be at most 448."""
    bits = as_bits(tl.abs(values) * 2.0**-120)
    normal = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    # The sum's last place is 2**-9, which is the step between subnormal codes.
    subnormal = as_bits(tl.abs(values) + 2.0**14) & 0xF
    return tl.where(tl.abs(values) < 2.0**-6, subnormal, normal) | ((as_bits(values) >> 24) & 0x80)


@device_function
def narrow(values, dtype: tl.constexpr):
    """FP32 values, rounded to the nearest of `dtype`. Bytes stand for FP8."""
    if dtype == tl.uint8:
        result = tl.where(values == values, e4m3_code(values), _E4M3_NAN).to(dtype)
    elif INTERPRETED and dtype == tl.bfloat16:
        bits = as_bits(values)
        rounded = tl.where(values == values, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        result = (rounded >> 16).to(tl.int16).to(dtype, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e4nv:
        result = e4m3_code(values).to(tl.uint8).to(dtype, bitcast=True)
    else:
        result = values.to(dtype)
    return result


@device_function
def widen(values):
    if values.dtype == tl.uint8:
        codes = values.to(tl.int32)
        result = tl.where(codes & _E4M3_NAN == _E4M3_NAN, float("nan"), e4m3_value(codes << 24))
    elif INTERPRETED and values.dtype == tl.bfloat16:
        result = as_float(values.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    elif INTERPRETED and values.dtype == tl.float8e4nv:
        result = e4m3_value(values.to(tl.int8, bitcast=True).to(tl.int32) << 24)
    else:
        result = values.to(tl.float32)
    return result


@device_function
def dot(left, right, total):
    """`right` is widened to the type of `left`."""
    if INTERPRETED:
        wide, other = widen(left).to(tl.float64), widen(right).to(tl.float64)
        result = tl.dot(wide, other, total.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    elif right.dtype == tl.uint8:
        result = tl.dot(left, widen(right).to(left.dtype), total)
    else:
        result = tl.dot(left, right.to(left.dtype), total)
    return result


@device_function
def renamed(values):
    """The same values, which the compiler takes for others. It costs no instruction."""
    if not INTERPRETED:
        PACK: tl.constexpr = 32 // values.dtype.primitive_bitwidth
        values = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [values], values.dtype, True, PACK
        )
    return values


@device_function
def clip(values, limit):
    """A NaN stays one."""
    return tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))


@device_function
def sigmoid(values):
    return 1 / (1 + tl.exp(-values))


@device_function
def softplus(values):
    small = tl.exp(-tl.abs(values))
    rest = tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1 + small))
    return tl.where(values < 0, 0.0, values) + rest
