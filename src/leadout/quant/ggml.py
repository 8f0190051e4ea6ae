"""Decoders of ggml's blocks into the codes, scales and offsets of a `BlockMatrix`.

Each takes uint8 [blocks, their bytes], on any device.
"""

import torch
from torch import Tensor

# The codes, the scales and perhaps the offsets.
Decoded = tuple[Tensor, ...]


def _halves(blocks: Tensor, start: int) -> Tensor:
    """[blocks, 1]: the FP16 number at byte `start`."""
    return _own(blocks[:, start : start + 2]).view(torch.float16)


def _own(part: Tensor) -> Tensor:
    """Aligned and dense, so that it can be viewed as a wider type."""
    return part.clone(memory_format=torch.contiguous_format)


def _paired(packed: Tensor, run: int) -> Tensor:
    """ggml's run of n bytes has weight j low and weight j + n high; ours pairs neighbours."""
    words = _own(packed).view(torch.int16).flatten()
    # Short runs of bytes are copied slowly, so they are moved as whole integers.
    unit = torch.int32 if run == 8 else torch.int64
    paired = packed.new_empty(len(words) * 2 // run, 2, run // 2 // unit.itemsize, dtype=unit)
    for half, nibbles in enumerate((words & 0x0F0F, (words >> 4).bitwise_and_(0x0F0F))):
        nibbles |= nibbles >> 4
        paired[:, half] = nibbles.to(torch.uint8).view(unit).view(len(paired), -1)
    return paired.view(torch.uint8)


def _fields(packed: Tensor, run: int, bits: int) -> Tensor:
    """A byte for each field: all the lowest of a run of bytes, then all the next, and so on."""
    runs = _own(packed).view(-1, run)
    fields = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.cat(fields, 1).view(len(packed), -1)


def _scales_and_offsets(blocks: Tensor, centre: int) -> Decoded:
    """Q4_K and Q5_K have eight 6-bit scales and minima. Our codes count from `centre`."""
    first, second, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    steps = torch.cat([first & 63, rest & 15 | first >> 6 << 4], 1)
    minima = torch.cat([second & 63, rest >> 4 | second >> 6 << 4], 1)
    scales = _halves(blocks, 0).float() * steps
    return scales, centre * scales - _halves(blocks, 2).float() * minima


def q4_0(blocks: Tensor) -> Decoded:
    return _paired(blocks[:, 2:], 16), _halves(blocks, 0)


def q8_0(blocks: Tensor) -> Decoded:
    return blocks[:, 2:].view(torch.int8), _halves(blocks, 0)


def q4_k(blocks: Tensor) -> Decoded:
    return _paired(blocks[:, 16:], 32), *_scales_and_offsets(blocks, 8)


def q5_k(blocks: Tensor) -> Decoded:
    codes = _fields(blocks[:, 48:], 32, 4) | _fields(blocks[:, 16:48], 32, 1) << 4
    return codes.view(torch.int8) - 16, *_scales_and_offsets(blocks, 16)


def q6_k(blocks: Tensor) -> Decoded:
    codes = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
    scales = _halves(blocks, 208).float() * blocks[:, 192:208].view(torch.int8)
    return codes.view(torch.int8) - 32, scales


def nvfp4(blocks: Tensor) -> Decoded:
    scales = (blocks.view(torch.int32)[:, :1] & 0x7F7F7F7F).view(torch.uint8)  # they are unsigned
    scales *= scales != 0x7F  # ggml reads E4M3's NaN as 0
    return _paired(blocks[:, 4:], 8), scales.view(torch.float8_e4m3fn)
