"""A gated delta net, on MLX's own kernel for the recurrence. All but its products are FP32."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.interface import DELTA_EPSILON, DeltaSettings, DeltaWeights, Span
from leadout.backends.mlx import ops
from leadout.backends.mlx.graph import Graph
from leadout.backends.mlx.weights import Weights
from leadout.backends.paging import PagedCache
from leadout.backends.recurrence import EARLIER_ROWS, Recurrence, State


class DeltaNet(Recurrence):
    """A snapshot shares its arrays with the state that it was taken of."""

    def __init__(
        self,
        graph: Graph,
        weights: DeltaWeights,
        settings: DeltaSettings,
        cache: PagedCache,
        output_scale: float,
        dtype: mx.Dtype,
    ) -> None:
        super().__init__(cache)
        self._graph, self._settings, self._dtype = graph, settings, dtype
        self._normalize, self._output_norm = map(
            ops.normalizer, (weights.input_norm, weights.output_norm)
        )
        matrices = weights.convolved, weights.decay, weights.strength, weights.gate, weights.output
        *self._inputs, self._gate, self._output = (Weights.of(each, dtype) for each in matrices)
        self._output_factor = mx.array(self._output.factor.item() * output_scale)
        self._taps = mx.array(weights.convolution.T[:, :, None].contiguous().numpy())
        self._rates, self._bias = (mx.array(x.numpy()) for x in (weights.rates, weights.decay_bias))
        self._key_of_values = mx.array(settings.key_of_values)
        heads, dim = settings.value_heads, settings.head_dim
        self._shapes = (heads, dim, dim), (EARLIER_ROWS, weights.convolved.shape[0] + 2 * heads)
        self._snapshots: dict[int, State] = {}
        self.page_bytes = 4 * sum(map(math.prod, self._shapes))

    def __call__(self, hidden: mx.array, spans: Tensor) -> mx.array:
        normed = self._normalize(hidden).astype(self._dtype)
        projected = mx.concatenate([each(normed) for each in self._inputs], 1).astype(mx.float32)
        heads = self._joined([self._advance(Span(*span), projected) for span in spans.tolist()])
        gates, ups = self._gate.unscaled(normed), self._output_norm(heads).flatten(1)
        gated = ops.swiglu(gates, ups, self._gate.factor, mx.array(1.0))
        return ops.add_scaled(hidden, self._output.unscaled(gated), self._output_factor)

    def read_page(self, page: int) -> NDArray[np.uint8]:
        self._graph.evaluate()
        parts = [np.asarray(part).ravel() for part in self._snapshots[page]]
        return np.concatenate(parts).view(np.uint8)

    def write_page(self, page: int, record: NDArray[np.uint8]) -> None:
        parts = zip(
            np.split(record.view(np.float32), [math.prod(self._shapes[0])]),
            self._shapes,
            strict=True,
        )
        self._snapshots[page] = State(*(mx.array(part.reshape(shape)) for part, shape in parts))

    def _joined(self, parts: Sequence[mx.array]) -> mx.array:
        return ops.joined(list(parts), 0)

    def _scan(self, state: State) -> tuple[mx.array, mx.array]:
        settings, rows, width = self._settings, state.rows[None], len(self._taps)
        keys, dim = settings.key_heads, settings.head_dim
        convolved = mx.conv1d(rows[:, :, :width], self._taps, groups=width)
        heads = ops.silu(convolved).reshape(*convolved.shape[:2], -1, dim)
        units = mx.fast.rms_norm(heads[:, :, : 2 * keys], None, DELTA_EPSILON / dim)
        own = [units[:, :, :keys] / dim, units[:, :, keys:] * dim**-0.5]
        if settings.is_tiled:
            own = [each[:, :, self._key_of_values] for each in own]
        steps, strengths = mx.split(rows[:, EARLIER_ROWS:, width:], 2, 2)
        factors = ops.decays(steps, self._rates, self._bias), mx.sigmoid(strengths)
        results, matrices = mx.fast.gated_delta_update(
            own[0], own[1], heads[:, :, 2 * keys :], *factors, state.matrices[None]
        )
        return results[0], matrices[0]

    def _kept(self, state: State) -> State:
        kept = state._replace(rows=state.rows[mx.arange(len(state.rows))])  # a slice is a view
        self._graph.include(*kept)
        return kept

    def _load(self, page: int | None) -> State:
        return State(*map(mx.zeros, self._shapes)) if page is None else self._snapshots[page]

    def _save(self, page: int, state: State) -> None:
        self._snapshots[page] = self._kept(state)
