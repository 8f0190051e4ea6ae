"""The attention half of a layer. Heads are [rows, heads, head_dim]."""

import functools
import itertools
from collections.abc import Sequence

import mlx.core as mx
import torch
from torch import Tensor

from leadout.backends.interface import AttentionSettings, AttentionWeights
from leadout.backends.mlx import ops
from leadout.backends.mlx.cache import Parts, Store
from leadout.backends.mlx.graph import Graph
from leadout.backends.mlx.passes import TILE_ROWS, Angles, Heads, Pass, Passes, Piece, dispatches
from leadout.backends.mlx.weights import Weights
from leadout.backends.paging import PagedCache


class Attention:
    def __init__(
        self,
        graph: Graph,
        passes: Passes,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
        dtype: mx.Dtype,
    ) -> None:
        self.passes = passes
        self._graph, self._settings, self._dtype = graph, settings, dtype
        self._normalize = ops.normalizer(weights.input_norm)
        self._query, self._key, self._value, self._output = (
            Weights.of(matrix, dtype)
            for matrix in (weights.query, weights.key, weights.value, weights.output)
        )
        self._gate = Weights.of(weights.gate, dtype) if weights.gate else None
        is_sigmoid = settings.gate_function == "sigmoid"
        self._gated = ops.sigmoid_gated if is_sigmoid else ops.softplus_gated
        self._output_factor = mx.array(self._output.factor.item() * output_scale)

        dim, pairs = settings.head_dim, len(settings.rotary.frequencies)
        kv_heads = weights.key.shape[0] // dim
        group = weights.query.shape[0] // weights.key.shape[0]
        self._heads = Heads(kv_heads, group, settings.causal, settings.window)
        self._partners = mx.array(
            [[[*range(pairs, 2 * pairs), *range(pairs), *range(2 * pairs, dim)]]]
        )
        self._query_norm, self._key_norm = (
            ops.normalizer(norm, dtype) for norm in (weights.query_norm, weights.key_norm)
        )
        self._spreads = cache.dtype == torch.int8
        self._keys, self._values = (
            Store(cache, scale, kv_heads, dim, dtype)
            for scale in (cache.key_scale, cache.value_scale)
        )
        # Only the target moves pages. A drafter sees fewer requests, and would undo its order.
        self._arranges = settings.window is None and not passes.group.stores
        passes.group.stores += self._keys, self._values

    def __call__(self, hidden: mx.array, spans: Tensor) -> mx.array:
        own = self.passes.of(spans, arranging=self._arranges)
        normed = self._normalize(hidden).astype(self._dtype)
        rows = hidden.shape[0]
        shape = rows, -1, self._settings.head_dim
        angles = self._write(normed, own)
        self._graph.note_read(self)
        queries = self._turned(self._query_norm(self._query(normed).reshape(shape)), angles)
        if self._settings.window:
            heads = self._attend_windows(queries, own)
        else:
            heads = ops.joined([self._attend(queries, each) for each in own.pieces(self._heads)], 0)
        if self._gate:
            heads = self._gated(heads, self._gate(normed).reshape(rows, heads.shape[1], -1))
        return ops.add_scaled(hidden, self._output.unscaled(heads.flatten(1)), self._output_factor)

    def write_context(self, rows: mx.array, spans: Tensor, *, normalize: bool) -> None:
        rows = self._normalize(rows) if normalize else rows
        self._write(rows.astype(self._dtype), self.passes.of(spans, arranging=False))

    def _write(self, normed: mx.array, own: Pass) -> Angles:
        """Returns the angles, which the queries need too."""
        self._graph.prepare_write(self)
        angles = own.angles(self._settings.rotary, self._settings.head_dim)
        shape = normed.shape[0], -1, self._settings.head_dim
        entries = own.entries(self._heads.kv_heads)
        keys = self._turned(self._key_norm(self._key(normed).reshape(shape)), angles)
        self._keys.write(entries, keys)
        self._values.write(entries, self._value(normed).reshape(shape))
        self._graph.include(*self._keys.parts, *self._values.parts)
        return angles

    def _turned(self, heads: mx.array, angles: Angles) -> mx.array:
        dim = self._settings.head_dim
        turned = ops.rotate(heads, mx.take_along_axis(heads, self._partners, 2), *angles)
        if self._spreads:
            return mx.hadamard_transform(turned.reshape(-1, dim & -dim)).reshape(heads.shape)
        return turned

    def _attend_windows(self, queries: mx.array, own: Pass) -> mx.array:
        """Each window is gathered from its pages."""
        (bundles, order), heads, results = own.windows(self._heads), queries.shape[1:], []
        for rows, height, entries, mask in bundles:
            padded = queries.reshape(-1, height, *heads) if rows is None else queries[rows]
            keys, values = self._keys.gather(entries), self._values.gather(entries)
            results.append(self._fused(padded, keys, values, mask).reshape(-1, *heads))
        return results[0] if order is None else ops.joined(results, 0)[order]

    def _attend(self, queries: mx.array, piece: Piece) -> mx.array:
        count = len(piece.rows)
        if count < queries.shape[0]:
            queries = queries[piece.rows.start : piece.rows.stop]
        keys, values = (
            [store.view(run) for run in piece.runs] for store in (self._keys, self._values)
        )
        is_masked = self._settings.causal and count > 1
        if count <= TILE_ROWS and (self._keys.form or len(piece.runs) > 1):
            return self._by_products(queries, keys, values, is_masked=is_masked)
        # One run of floats is read in place. Else a prefill has the rows to repay a copy.
        whole_keys = ops.joined([self._keys.widen(parts) for parts in keys], 2)
        whole_values = ops.joined([self._values.widen(parts) for parts in values], 2)
        mask = "causal" if is_masked else None
        queries, length, results = mx.expand_dims(queries, 0), whole_keys.shape[2], []
        for rows in dispatches(count, length, queries.shape[2] * queries.shape[3]):
            own = queries, whole_keys, whole_values
            if len(rows) < count:
                end = length - (count - rows.stop if is_masked else 0)
                seen = whole_keys[:, :, :end], whole_values[:, :, :end]
                own = queries[:, rows.start : rows.stop], *seen
            results.append(self._fused(*own, mask))
        return ops.joined(results, 1).squeeze(0)

    def _fused(
        self, queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | str | None
    ) -> mx.array:
        """`queries` and the result are [pieces, rows, heads, head_dim]."""
        return mx.fast.scaled_dot_product_attention(
            queries.swapaxes(1, 2), keys, values, scale=self._settings.score_scale, mask=mask
        ).swapaxes(1, 2)

    def _by_products(
        self, queries: mx.array, keys: Sequence[Parts], values: Sequence[Parts], *, is_masked: bool
    ) -> mx.array:
        """For what the fused kernel cannot read in place: 8 bits, or runs that lie apart."""
        rows, heads, dim = queries.shape
        scaled = ops.scaled(queries, mx.array(self._settings.score_scale))
        grouped = scaled.swapaxes(0, 1).reshape(1, self._heads.kv_heads, -1, dim)
        scores = ops.joined(
            [self._keys.multiply(grouped, each, transpose=True) for each in keys], 3
        )
        if is_masked:
            length = scores.shape[3]
            last_keys = mx.array([*range(length - rows, length)] * self._heads.group)
            scores = mx.where(mx.arange(length) <= last_keys[:, None], scores, -mx.inf)
        ends = list(itertools.accumulate(parts[0].shape[2] for parts in values))
        weights = mx.split(mx.softmax(scores, 3, precise=True), ends[:-1], 3)
        sums = (
            self._values.multiply(own, parts, transpose=False)
            for own, parts in zip(weights, values, strict=True)
        )
        return functools.reduce(mx.add, sums).reshape(heads, rows, dim).swapaxes(0, 1)
