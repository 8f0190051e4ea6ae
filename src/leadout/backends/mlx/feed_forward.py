"""The MLPs of a layer. Routing stays in the graph."""

import mlx.core as mx
from torch import Tensor

from leadout.backends.interface import Experts, Mlp, Norm
from leadout.backends.mlx import ops
from leadout.backends.mlx.graph import Graph
from leadout.backends.mlx.weights import Repacked, Weights, repack
from leadout.quant.matrices import Matrix

# From so many choices on they are sorted by expert, so that Metal reads each one once or from its
# cache, and in a prefill multiplies its rows as a matrix.
_SORTED_CHOICES = 64


class FeedForward:
    def __init__(
        self,
        graph: Graph,
        norm: Norm | None,
        experts: Experts | None,
        shared: Mlp | None,
        output_scale: float,
        dtype: mx.Dtype,
    ) -> None:
        self._normalize, self._dtype = ops.normalizer(norm), dtype
        self._routed = _RoutedExperts(graph, experts, dtype) if experts else None
        weigher = experts.shared_gate if experts else None
        self._shared = _SharedMlp(shared, weigher, output_scale, dtype) if shared else None
        self._routed_factor = mx.array(output_scale * (experts.routing.scale if experts else 1))

    def __call__(self, hidden: mx.array, spans: Tensor) -> mx.array:
        normed = self._normalize(hidden)
        rows = normed.astype(self._dtype)
        if self._shared:
            hidden = self._shared(hidden, rows)
        if self._routed:
            hidden = ops.add_scaled(hidden, self._routed(normed, rows), self._routed_factor)
        return hidden


class _SharedMlp:
    def __init__(
        self, mlp: Mlp, weigher: Matrix | None, output_scale: float, dtype: mx.Dtype
    ) -> None:
        self._weigher = Weights.of(weigher, dtype) if weigher else None
        self._gate, self._up, self._down = (
            Weights.of(matrix, dtype) for matrix in (mlp.gate, mlp.up, mlp.down)
        )
        self._factor = mx.array(self._down.factor.item() * output_scale)

    def __call__(self, hidden: mx.array, rows: mx.array) -> mx.array:
        gate, up = self._gate, self._up
        inner = ops.swiglu(gate.unscaled(rows), up.unscaled(rows), gate.factor, up.factor)
        if self._weigher:
            inner = ops.sigmoid_gated(inner, self._weigher(rows))
        return ops.add_scaled(hidden, self._down.unscaled(inner), self._factor)


class _RoutedExperts:
    def __init__(self, graph: Graph, experts: Experts, dtype: mx.Dtype) -> None:
        self._graph, self._routing = graph, experts.routing
        # In FP32, since BF16 would make ties of the closest scores.
        self._router = Weights.of(experts.router, mx.float32)
        bias = experts.selection_bias
        self._negated_bias = mx.array(0.0) if bias is None else mx.array(-bias.numpy())
        each = [_repacked(mlp, dtype) for mlp in experts.mlps]
        self._gate, self._up, self._down = map(Weights.stacked, zip(*each, strict=True))

    def __call__(self, normed: mx.array, rows: mx.array) -> mx.array:
        chosen, scores = self._route(normed)
        self._graph.count_experts(chosen)
        count, top_k = chosen.shape
        if count * top_k < _SORTED_CHOICES:
            results = self._apply(rows.reshape(count, 1, 1, -1), chosen, are_sorted=False)
        else:
            order = mx.argsort(experts := chosen.flatten())
            inputs = mx.expand_dims(rows, 1)[order // top_k]
            results = self._apply(inputs, experts[order], are_sorted=True)[mx.argsort(order)]
        if self._routing.normalize:
            scores = scores / scores.sum(1, keepdims=True)
        weights = scores.astype(rows.dtype).reshape(count, 1, top_k)
        return (weights @ results.reshape(count, top_k, -1)).squeeze(1)

    def _route(self, normed: mx.array) -> tuple[mx.array, mx.array]:
        """The chosen experts and their scores, both [rows, top_k]."""
        routing, logits = self._routing, self._router(normed)
        if routing.softcap:
            logits = routing.softcap * mx.tanh(logits / routing.softcap)
        scores = mx.sigmoid(logits) if routing.score == "sigmoid" else mx.softmax(logits, 1)
        ranked = mx.argpartition(self._negated_bias - scores, routing.top_k - 1, 1)
        chosen = ranked[:, : routing.top_k]
        return chosen, mx.take_along_axis(scores, chosen, 1)

    def _apply(self, rows: mx.array, experts: mx.array, *, are_sorted: bool) -> mx.array:
        gate, up = self._gate, self._up
        gates = gate.of_experts(rows, experts, are_sorted=are_sorted)
        ups = up.of_experts(rows, experts, are_sorted=are_sorted)
        inner = ops.swiglu(gates, ups, gate.factors_of(experts), up.factors_of(experts))
        return self._down.of_experts(inner, experts, are_sorted=are_sorted)


def _repacked(mlp: Mlp, dtype: mx.Dtype) -> tuple[Repacked, Repacked, Repacked]:
    """The down product is linear in the up product, which so applies both factors in one step."""
    gate, up, down = (repack(matrix, dtype) for matrix in (mlp.gate, mlp.up, mlp.down))
    return gate, up._replace(factor=up.factor * down.factor), down._replace(factor=1.0)
