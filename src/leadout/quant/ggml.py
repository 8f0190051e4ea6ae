"""The fields of ggml's blocks. Each reader takes uint8 [blocks, their bytes], on any device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Fields(NamedTuple):
    """weight = the value of its code * factor * step + addend * minimum. Each is [blocks, some]."""

    # uint8 for each weight, or int16 for each entry of a grid.
    codes: Tensor
    factor: Tensor
    # Small integers, for equal parts of the block. Absent ones are 1.
    steps: Tensor | None = None
    addend: Tensor | None = None
    minima: Tensor | None = None
    # With a grid, 1 for each weight that is negative.
    signs: Tensor | None = None


def halves(blocks: Tensor, start: int) -> Tensor:
    """[blocks, 1]: the FP16 number at byte `start`."""
    return own(blocks[:, start : start + 2]).view(torch.float16)


def own(part: Tensor) -> Tensor:
    """Aligned and dense, so that it can be viewed as a wider type."""
    return part.clone(memory_format=torch.contiguous_format)


def split(packed: Tensor, run: int, bits: int) -> Tensor:
    """A byte for each field: all the lowest of a run of bytes, then all the next, and so on."""
    runs = own(packed).view(-1, run)
    fields = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.cat(fields, 1).view(len(packed), -1)


def unsplit(fields: Tensor, run: int, bits: int) -> Tensor:
    """The inverse of `split`."""
    return joined(fields.view(len(fields), -1, 8 // bits, run).transpose(2, 3), bits).flatten(1)


def joined(fields: Tensor, bits: int) -> Tensor:
    """The last dimension as bit fields of one number, the first of them lowest."""
    number = own(fields[..., 0])
    for index in range(1, fields.shape[-1]):
        number |= fields[..., index] << index * bits
    return number


def q4_1(blocks: Tensor) -> Fields:
    return Fields(split(blocks[:, 4:], 16, 4), halves(blocks, 0), addend=halves(blocks, 2))


def _five_bits(packed: Tensor) -> Tensor:
    return split(packed[:, 4:], 16, 4) | split(packed[:, :4], 1, 1) << 4


def q5_0(blocks: Tensor) -> Fields:
    return Fields(_five_bits(blocks[:, 2:]), halves(blocks, 0))


def q5_1(blocks: Tensor) -> Fields:
    return Fields(_five_bits(blocks[:, 4:]), halves(blocks, 0), addend=halves(blocks, 2))


def iq4_nl(blocks: Tensor) -> Fields:
    return Fields(split(blocks[:, 2:], 16, 4), halves(blocks, 0))


def mxfp4(blocks: Tensor) -> Fields:
    """Its factor is FP32, and 0 in place of the one that would be subnormal."""
    return Fields(split(blocks[:, 1:], 16, 4), (blocks[:, :1].int() << 23).view(torch.float32))


def q2_k(blocks: Tensor) -> Fields:
    codes, both = split(blocks[:, 16:80], 32, 2), blocks[:, :16]
    return Fields(codes, halves(blocks, 80), both & 15, -halves(blocks, 82), both >> 4)


def q3_k(blocks: Tensor) -> Fields:
    codes = split(blocks[:, 32:96], 32, 2) | split(blocks[:, :32], 32, 1) << 2
    steps = split(blocks[:, 96:104], 8, 4) | split(blocks[:, 104:108], 4, 2) << 4
    return Fields(codes, halves(blocks, 108), steps.view(torch.int8) - 32)


def _with_minima(codes: Tensor, blocks: Tensor) -> Fields:
    first, second, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    steps = torch.cat([first & 63, rest & 15 | first >> 6 << 4], 1)
    minima = torch.cat([second & 63, rest >> 4 | second >> 6 << 4], 1)
    return Fields(codes, halves(blocks, 0), steps, -halves(blocks, 2), minima)


def q4_k(blocks: Tensor) -> Fields:
    return _with_minima(split(blocks[:, 16:], 32, 4), blocks)


def q5_k(blocks: Tensor) -> Fields:
    return _with_minima(split(blocks[:, 48:], 32, 4) | split(blocks[:, 16:48], 32, 1) << 4, blocks)


def q6_k(blocks: Tensor) -> Fields:
    codes = split(blocks[:, :128], 64, 4) | split(blocks[:, 128:192], 32, 2) << 4
    return Fields(codes, halves(blocks, 208), blocks[:, 192:208].view(torch.int8))


def iq4_xs(blocks: Tensor) -> Fields:
    steps = split(blocks[:, 4:8], 1, 4) | split(blocks[:, 2:4], 1, 2) << 4
    return Fields(split(blocks[:, 8:], 16, 4), halves(blocks, 0), steps.view(torch.int8) - 32)


def _on_grid(blocks: Tensor, indices: Tensor, nibbles: Tensor, sign_bytes: Tensor) -> Fields:
    signs = split(sign_bytes, 1, 1)
    return Fields(indices.short(), halves(blocks, 0), 2 * nibbles.to(torch.uint8) + 1, signs=signs)


def _with_parity(sevens: Tensor) -> Tensor:
    """Bytes of signs, whose eighth makes the number of negative ones even."""
    parity = sevens = sevens.to(torch.uint8) & 127
    for shift in (4, 2, 1):
        parity = parity ^ parity << shift
    return sevens | parity & 128


def _steps_and_signs(packed: Tensor) -> tuple[Tensor, Tensor]:
    """From words of four times seven signs and a step."""
    words = own(packed).view(torch.int32)
    sevens = torch.stack([words >> shift for shift in range(0, 28, 7)], -1).flatten(1)
    return words >> 28 & 15, _with_parity(sevens)


def iq2_xxs(blocks: Tensor) -> Fields:
    indices, rest = (each.flatten(1) for each in blocks[:, 2:].reshape(-1, 8, 2, 4).unbind(2))
    return _on_grid(blocks, indices, *_steps_and_signs(rest))


def iq2_xs(blocks: Tensor) -> Fields:
    shorts = own(blocks[:, 2:66]).view(torch.int16)
    return _on_grid(blocks, shorts & 511, split(blocks[:, 66:], 1, 4), _with_parity(shorts >> 9))


def iq2_s(blocks: Tensor) -> Fields:
    indices = blocks[:, 2:34] | split(blocks[:, 66:74], 1, 2).short() << 8
    return _on_grid(blocks, indices, split(blocks[:, 74:], 1, 4), blocks[:, 34:66])


def iq3_xxs(blocks: Tensor) -> Fields:
    return _on_grid(blocks, blocks[:, 2:66], *_steps_and_signs(blocks[:, 66:]))


def iq3_s(blocks: Tensor) -> Fields:
    indices = blocks[:, 2:66] | split(blocks[:, 66:74], 1, 1).short() << 8
    return _on_grid(blocks, indices, split(blocks[:, 106:], 1, 4), blocks[:, 74:106])
