"""The gated delta net. A step is computed in FP64, and its state rounded to FP32."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from leadout.backends.interface import DELTA_EPSILON, DeltaSettings, DeltaWeights, Span
from leadout.backends.paging import PagedCache
from leadout.backends.recurrence import EARLIER_ROWS, Recurrence, State
from leadout.backends.reference import ops


class DeltaNet(Recurrence):
    def __init__(
        self, weights: DeltaWeights, settings: DeltaSettings, cache: PagedCache, output_scale: float
    ) -> None:
        super().__init__(cache)
        self._weights, self._settings, self._output_scale = weights, settings, output_scale
        heads, dim = settings.value_heads, settings.head_dim
        self._widths = [weights.convolved.shape[0], heads, heads]
        shapes = (heads, dim, dim), (EARLIER_ROWS, sum(self._widths))
        device = cache.page_table.device
        self._snapshots = [torch.empty(cache.pages, *shape, device=device) for shape in shapes]
        self._blank = State(*(torch.zeros(shape, device=device) for shape in shapes))
        self.pages = [part.flatten(1).view(torch.uint8) for part in self._snapshots]

    def __call__(self, hidden: Tensor, spans: Tensor) -> Tensor:
        weights = self._weights
        normed = ops.normalize(hidden, weights.input_norm)
        matrices = weights.convolved, weights.decay, weights.strength
        projected = torch.cat([ops.project(normed, matrix) for matrix in matrices], 1)
        heads = torch.cat([self._advance(Span(*span), projected) for span in spans.tolist()])
        gates = functional.silu(ops.project(normed, weights.gate).double()).float()
        gated = ops.normalize(heads, weights.output_norm).flatten(1) * gates
        return hidden + ops.project(gated, weights.output) * self._output_scale

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))

    def _scan(self, state: State) -> tuple[Tensor, Tensor]:
        matrices, results = state.matrices, []
        for query, key, value, decay, strength in zip(*self._operands(state.rows), strict=True):
            decayed = matrices.double() * decay[:, None, None]
            change = strength[:, None] * (value - (decayed * key[:, None]).sum(2))
            matrices = (decayed + change[:, :, None] * key[:, None]).float()
            results.append((matrices * query[:, None]).sum(2).float())
        return torch.stack(results), matrices

    def _operands(self, rows: Tensor) -> list[Tensor]:
        """Queries, keys, values, decays and strengths, for each row and value head."""
        weights, settings, count = self._weights, self._settings, len(rows) - EARLIER_ROWS
        channels, decays, strengths = torch.split(rows.double(), self._widths, 1)
        taps = (channels[at : at + count] * tap for at, tap in enumerate(weights.convolution))
        heads = functional.silu(torch.stack(list(taps)).sum(0)).view(count, -1, settings.head_dim)
        turned, values = torch.split(heads, [2 * settings.key_heads, settings.value_heads], 1)
        units = turned * (turned.square().sum(2, keepdim=True) + DELTA_EPSILON).rsqrt()
        queries, keys = (each[:, settings.key_of_values] for each in units.chunk(2, 1))
        steps = functional.softplus(decays[EARLIER_ROWS:] + weights.decay_bias)
        factors = (weights.rates * steps).exp(), strengths[EARLIER_ROWS:].sigmoid()
        return [queries * settings.head_dim**-0.5, keys, values, *factors]

    def _kept(self, state: State) -> State:
        return state._replace(rows=state.rows.clone())

    def _load(self, page: int | None) -> State:
        return self._blank if page is None else State(*(part[page] for part in self._snapshots))

    def _save(self, page: int, state: State) -> None:
        for part, values in zip(self._snapshots, state, strict=True):
            part[page] = values
