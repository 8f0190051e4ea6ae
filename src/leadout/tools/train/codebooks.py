"""The selector's codebooks while they are trained.

A run sees most tokens a few times or never, too seldom to learn a vector for each. So it learns
what to add to each codebook as a function of the target's own vector for the token.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadout.checkpoints.stored import StoredMatrix

_ROWS_AT_ONCE = 8192


class TrainedCodebook:
    def __init__(self, start: StoredMatrix, vectors: Tensor) -> None:
        """`vectors` has a row for each token. Until it is trained, it gives `start`."""
        self.name, self._vectors = start.values.name, vectors
        self._start = start.read().dequantize().to(vectors.device, copy=True)
        # Embeddings share a large common part, which says nothing of a token.
        self._mean = vectors.mean(0, dtype=torch.float32)
        self._map = nn.Parameter(self._start.new_zeros(start.shape[1], vectors.shape[1]))

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [self._map]

    def __call__(self, tokens: Tensor) -> Tensor:
        distinct, places = torch.unique(tokens, return_inverse=True)
        vectors = functional.rms_norm(self._vectors[distinct] - self._mean, self._mean.shape)
        rows = self._start[distinct] + functional.linear(vectors, self._map)
        return functional.embedding(places, rows)

    @torch.no_grad()
    def tensor(self) -> Tensor:
        tokens = torch.arange(len(self._start), device=self._start.device)
        return torch.cat(
            [self(part).bfloat16().cpu() for part in torch.split(tokens, _ROWS_AT_ONCE)]
        )
