"""What the self-check needs to know of MLX."""

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor

from leadout.backends.checking.backend import CheckedBackend
from leadout.backends.checking.trials import Trials
from leadout.backends.mlx.backend import MlxBackend


class MlxTrials(Trials):
    # The int8 cache is rounded in MLX's own way, so both sides have an error of their own.
    int8_tolerance = 0.05

    def upload(self, rows: Tensor) -> mx.array:
        return mx.array(rows)

    def download(self, rows: mx.array) -> Tensor:
        self.backend.wait()
        return torch.from_numpy(np.array(rows.astype(mx.float32)))


def checked_backend(dtype: mx.Dtype | None = None) -> CheckedBackend:
    return CheckedBackend("mlx back end", lambda: MlxBackend(dtype), MlxTrials)
