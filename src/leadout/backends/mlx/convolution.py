"""DFlash2's convolution. It follows `reference.ops.convolve`."""

import mlx.core as mx
import numpy as np
from torch import Tensor


class Convolution:
    def __init__(self, base: Tensor, side: int) -> None:
        self._base, self._side = mx.array(base[side].numpy()), side

    def __call__(
        self,
        rows: mx.array,
        kernels: mx.array,
        spans: Tensor,
        less: mx.array | None = None,
        onto: mx.array | None = None,
    ) -> mx.array:
        count, taps = rows.shape[0], self._base.shape[0]
        first_rows, lengths = spans.numpy()[:, :2].T
        sources = np.arange(count)[:, None] - np.arange(taps)
        reaches = (mx.array(sources - np.repeat(first_rows, lengths)[:, None]) >= 0)[:, :, None]
        values = (rows if less is None else rows - less)[mx.array(np.maximum(sources, 0))]
        own = kernels.reshape(count, 2, taps, -1)[:, self._side]
        weights = self._base + mx.repeat(own, rows.shape[1] // own.shape[2], 2)
        sums = mx.where(reaches, weights * values, 0).sum(1)
        return sums if onto is None else onto + sums
