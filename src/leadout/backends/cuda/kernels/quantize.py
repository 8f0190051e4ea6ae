# mypy: ignore-errors
"""Rounding weights at load, to the bytes of `quant.quantize`, and W4A4's inputs."""

import triton
import triton.language as tl

from leadout.backends.cuda.kernels.numbers import (
    as_bits,
    device_function,
    e4m3_code,
    e4m3_value,
    narrow,
    widen,
)


@device_function
def _e2m1_words(blocks, scale_codes, global_scale, shifts):
    """[blocks, 2] words of eight codes. A tie goes to the even code."""
    steps = tl.div_rn(e4m3_value(scale_codes << 24), global_scale)
    scaled = tl.div_rn(blocks, tl.where(steps == 0, 1.0, steps)[:, None])
    size = tl.abs(scaled)
    codes = tl.where(scaled < 0, 8, 0) + (size > 0.25) + (size >= 0.75) + (size > 1.25)
    codes = codes + (size >= 1.75) + (size > 2.5) + (size >= 3.5) + (size > 5.0)
    return tl.sum(tl.reshape(codes, (blocks.shape[0], 2, 8)) << shifts[None, None, :], 2)


@device_function
def _load_blocks(source, count, BLOCKS: tl.constexpr, SIZE: tl.constexpr):
    ids = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    places = ids[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    return ids, places, widen(tl.load(source + places, (ids < count)[:, None], 0.0))


@triton.jit(do_not_specialize=["count"])
def weights_to_nvfp4(source, words, scales, count, global_scale, BLOCKS: tl.constexpr):
    ids, _, blocks = _load_blocks(source, count, BLOCKS, 16)
    steps = widen(narrow(tl.div_rn(tl.max(tl.abs(blocks), 1), 6.0), source.dtype.element_ty))
    codes = e4m3_code(tl.minimum(steps * global_scale, 448.0))
    codes = tl.where(codes == 0, 0x20, codes)  # 0.125
    tl.store(scales + ids, codes.to(tl.uint8), ids < count)
    packed = _e2m1_words(blocks, codes, global_scale, 4 * tl.arange(0, 8))
    tl.store(words + 2 * ids[:, None] + tl.arange(0, 2)[None, :], packed, (ids < count)[:, None])


@triton.jit(do_not_specialize=["count"])
def weights_to_int8(source, codes, scales, count, BLOCKS: tl.constexpr):
    ids, places, blocks = _load_blocks(source, count, BLOCKS, 32)
    steps = tl.minimum(tl.div_rn(tl.max(tl.abs(blocks), 1), 127.0), 65504.0).to(tl.float16)
    tl.store(scales + ids, steps, ids < count)
    divisors = tl.where(widen(steps) == 0, 1.0, widen(steps))
    scaled = tl.minimum(tl.maximum(tl.div_rn(blocks, divisors[:, None]), -127.0), 127.0)
    # The sum's last place is 1, so its lowest bits are the nearest integer.
    tl.store(codes + places, as_bits(scaled + 12582912.0).to(tl.int8), (ids < count)[:, None])


@triton.jit(do_not_specialize=["share"])
def inputs_to_nvfp4(
    source,  # BF16 [source rows, width]
    width,
    input_scales,  # of each expert
    experts,  # None, or the expert of each choice
    share,
    words,  # [rows or choices, padded width / 8], in the order of the weights' codes
    scales,
    BLOCKS: tl.constexpr,
):
    row, count = tl.program_id(0).to(tl.int64), (width + 127) // 128 * 8
    input_scale = tl.load(input_scales + (0 if experts is None else tl.load(experts + row)))
    ids = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    columns = ids[:, None] * 16 + tl.arange(0, 16)[None, :]
    blocks = widen(tl.load(source + row // share * width + columns, columns < width, 0.0))
    codes = e4m3_code(tl.minimum(tl.div_rn(tl.max(tl.abs(blocks), 1), 6.0) * input_scale, 448.0))
    # Rounding would hide a value that is not finite, so its block gets the scale that is a NaN.
    finite = tl.min((tl.abs(blocks) < float("inf")).to(tl.int32), 1) > 0
    tl.store(scales + row * count + ids, tl.where(finite, codes, 0x7F).to(tl.uint8), ids < count)
    fields = tl.arange(0, 8)
    packed = _e2m1_words(blocks, codes, input_scale, 4 * (fields // 2) + 16 * (fields % 2))
    places = 2 * (row * count + ids[:, None]) + tl.arange(0, 2)[None, :]
    tl.store(words + places, packed, (ids < count)[:, None])
