"""The mlx back end with PyTorch's tensors at its ends, so that the shared tests can drive it."""

import mlx.core as mx
import numpy as np
import torch

from leadout.backends.mlx.backend import MlxBackend


def to_torch(array):
    return torch.from_numpy(np.array(array.astype(mx.float32)))


def run_block(backend, block, hidden, spans):
    after = block(mx.array(hidden), spans)
    backend.wait()
    return to_torch(after)


class TorchFacing(MlxBackend):
    def __init__(self, *, in_bf16=False):
        """In BF16 it builds the very graph that it builds under Metal."""
        super().__init__(mx.bfloat16 if in_bf16 else mx.float32)

    def _linear(self, matrix):
        project = super()._linear(matrix)

        def run(rows, scale=1.0):
            product = project(mx.array(rows), scale)
            self.wait()
            return to_torch(product)

        return run

    def norm(self, norm):
        normalize = super().norm(norm)
        return lambda hidden, rows=None: normalize(mx.array(hidden), rows)

    def convolution(self, base, side):
        convolve = super().convolution(base, side)
        return lambda rows, kernels, *others, **named: convolve(
            rows, mx.array(kernels), *others, **named
        )

    def pick(self, logits, picks, **options):
        return super().pick(mx.array(logits), picks, **options)
