"""Quantising to ggml's Q5_0 and Q6_K, with the scales that leave the least squared error.

It runs on any device. `csrc/kernels/convert.h` gives the same bytes, so each sum has a fixed order.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from leadout.quant.formats import KEPT_FORMATS
from leadout.quant.ggml import unsplit
from leadout.quant.matrices import FloatMatrix, GgmlMatrix

# Of the scale that gives the largest weight the last code. Each rounds the others differently.
_STRETCHES = tuple(stretch / 64 for stretch in range(62, 76))
_CHUNK_WEIGHTS = 2**23
_LEAST_HALF, _MOST_HALF = 2**-24, 65504.0


def to_ggml(matrix: FloatMatrix, kind: str) -> GgmlMatrix:
    encode, width = {"q5_0": _q5_0, "q6_k": _q6_k}[kind], KEPT_FORMATS[kind].stored_weights
    chunks = torch.split(matrix.values, max(_CHUNK_WEIGHTS // matrix.shape[1], 1))
    parts = [encode(rows.float().reshape(-1, width)).view(len(rows), -1) for rows in chunks]
    return GgmlMatrix(kind, torch.cat(parts))


class _Runs:
    """Weights that share a scale. A weight is scale * (code - bias)."""

    def __init__(self, runs: Tensor, bias: int) -> None:
        self._columns, self._bias = runs.T.contiguous(), bias

    def plain_scales(self) -> Tensor:
        """The lowest code has no opposite, so the largest magnitude gets it, whatever its sign."""
        low, high = self._columns.aminmax(dim=0)
        return torch.where(high >= -low, high, low) * (-1 / self._bias)

    def search(
        self, plain: Tensor, unit: Tensor | float, snap: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Of some multiples of `plain`, as `snap` rounds them, the first with the least error."""
        best, least = snap(plain), torch.full_like(plain, torch.inf)
        for stretch in _STRETCHES:
            tried = snap(plain * stretch)
            scales = tried * unit
            error, *others = self._levels(scales).mul_(scales).sub_(self._columns).square_()
            for squares in others:
                error += squares
            best, least = torch.where(error < least, tried, best), least.minimum(error)
        return best

    def codes(self, scales: Tensor) -> Tensor:
        return self._levels(scales).add_(self._bias).to(torch.uint8).T.contiguous()

    def _levels(self, scales: Tensor) -> Tensor:
        inverses = torch.where(scales.abs() < _LEAST_HALF, 0, scales.reciprocal())
        return (self._columns * inverses).clamp_(-self._bias, self._bias - 1).round_()


def _q5_0(blocks: Tensor) -> Tensor:
    runs = _Runs(blocks, 16)
    found = runs.search(runs.plain_scales(), 1.0, lambda scales: scales)
    sizes = found.abs().clamp(max=_MOST_HALF).half()
    scales = torch.where(found < 0, -sizes, sizes)
    codes = runs.codes(scales.float())
    fields = (
        scales[:, None].view(torch.uint8),
        unsplit(codes >> 4, 1, 1),
        unsplit(codes & 15, 16, 4),
    )
    return torch.cat(fields, 1)


def _q6_k(blocks: Tensor) -> Tensor:
    # The largest plain step is 112, which leaves room to stretch. Rounded up, it is never zero.
    # The divisor is a tensor, because a GPU would multiply by a number's reciprocal.
    nearest = (blocks.abs().amax(1) / blocks.new_tensor(32 * 112)).clamp(max=65000).half()
    stored = (nearest.view(torch.int16) + 1).view(torch.float16)
    factors, runs = stored.float().repeat_interleave(16), _Runs(blocks.view(-1, 16), 32)
    steps = runs.search(
        runs.plain_scales() / factors, factors, lambda steps: steps.clamp(-127, 127).round()
    )
    codes = runs.codes(steps * factors).view(-1, 256)
    head = steps.to(torch.int8).view(-1, 16).view(torch.uint8), stored[:, None].view(torch.uint8)
    return torch.cat([unsplit(codes & 15, 64, 4), unsplit(codes >> 4, 32, 2), *head], 1)
