"""Codes of up to eight bits as one stream for each row, the lowest bits first."""

import torch
from torch import Tensor

# Runs of so many bytes, and a mask of every second such run.
_RUNS = ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF))


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """From a byte for each code, of which a row has a multiple of eight."""
    if bits == 8:
        return codes
    words = codes.contiguous().view(torch.int64)
    for width, mask in _RUNS:
        words = words & mask | (words >> 8 * width & mask) << bits * width
    return words.view(torch.uint8).view(len(codes), -1, 8)[..., :bits].flatten(1)


def unpack_bits(stream: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_bits`. A row that ends within eight codes is filled up with zeros."""
    if bits == 8:
        return stream
    eights = torch.nn.functional.pad(stream, (0, -stream.shape[1] % bits)).reshape(-1, bits)
    words = torch.nn.functional.pad(eights, (0, 8 - bits)).view(torch.int64)
    for width, mask in reversed(_RUNS):
        kept = mask // (256**width - 1) * (2 ** (bits * width) - 1)
        words = words & kept | (words >> bits * width & kept) << 8 * width
    return words.view(torch.uint8).view(len(stream), -1)
