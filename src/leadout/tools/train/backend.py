"""A back end for training: the server's own wiring runs on it, with gradients.

It keeps no cache. The context is that of the last write, and each span is a block of its own, which
sees the context of its slot before its anchor. So one pass can hold hundreds of blocks of a reply.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from leadout.backends.interface import (
    AttentionBlock,
    AttentionSettings,
    AttentionWeights,
    Block,
    Convolution,
    Embedding,
    Experts,
    Linear,
    Mlp,
    Norm,
    RowNorm,
    Span,
    Taps,
)
from leadout.backends.paging import PagedCache
from leadout.backends.reference import ops
from leadout.backends.reference.backend import ReferenceBackend
from leadout.backends.taps import keeping_taps
from leadout.quant.matrices import FloatMatrix, Matrix


class TrainingBackend(ReferenceBackend):
    """It uses the tensors that it is given and copies none. They are floats, on its device."""

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        assert isinstance(table, FloatMatrix)
        return (
            lambda tokens, scale: table.values[tokens].float() * scale,
            lambda rows, scale=1.0: _project(rows * scale, table),
        )

    def norm(self, norm: Norm | None) -> RowNorm:
        def normalize(hidden: Tensor, rows: Tensor | None = None) -> Tensor:
            return _normalize(hidden if rows is None else hidden[rows], norm)

        return normalize

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> AttentionBlock:
        return _Attention(weights, settings, output_scale)

    def feed_forward(
        self, norm: Norm | None, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        assert shared and not experts

        def block(hidden: Tensor, spans: Tensor) -> Tensor:
            normed = _normalize(hidden, norm)
            inner = functional.silu(_project(normed, shared.gate)) * _project(normed, shared.up)
            return hidden + _project(inner, shared.down) * output_scale

        return block

    def convolution(self, base: Tensor, side: int) -> Convolution:
        return partial(ops.convolve, base, side)

    def taps(self, norms: Sequence[Norm | None], max_rows: int, width: int) -> Taps:
        """The rows are kept as they are, since a copy in a buffer would have no gradient."""
        return keeping_taps([self.norm(norm) for norm in norms], lambda parts: torch.cat(parts, 1))


@dataclass
class _Attention:
    weights: AttentionWeights
    settings: AttentionSettings
    output_scale: float
    # By slot: positions, keys and values.
    context: dict[int, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)

    def write_context(self, rows: Tensor, spans: Tensor, *, normalize: bool) -> None:
        rows = _normalize(rows, self.weights.input_norm if normalize else None)
        own = [Span(*row) for row in spans.tolist()]
        positions, lengths = _positions(own, rows.device), [span.rows for span in own]
        parts = (
            each.split_with_sizes(lengths)
            for each in (positions, *self._keys_values(rows, positions))
        )
        self.context = {
            span.slot: part for span, part in zip(own, zip(*parts, strict=True), strict=True)
        }

    def __call__(self, hidden: Tensor, spans: Tensor) -> Tensor:
        """The spans are equally long, and those of a slot are consecutive."""
        weights, blocks = self.weights, [Span(*row) for row in spans.tolist()]
        normed, positions = (
            _normalize(hidden, weights.input_norm),
            _positions(blocks, hidden.device),
        )
        queries = _normalize(self._heads(normed, weights.query), weights.query_norm)
        queries = self._rotate(queries, positions) * self.settings.score_scale
        counts = {slot: len(list(own)) for slot, own in itertools.groupby(b.slot for b in blocks)}
        parts = (
            torch.unflatten(each, 0, (len(blocks), -1)).split_with_sizes(list(counts.values()))
            for each in (queries, positions, *self._keys_values(normed, positions))
        )
        heads = torch.cat([self._attend(*each) for each in zip(counts, *parts, strict=True)])
        if weights.gate is not None:
            gates = functional.softplus(_project(normed, weights.gate))
            heads = heads * torch.unflatten(gates, 1, (heads.shape[1], -1))
        return hidden + _project(heads.flatten(1), weights.output) * self.output_scale

    def _attend(
        self, slot: int, queries: Tensor, positions: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """In the subscripts: blocks, rows, KV heads, their groups, channels, context, keys."""
        past, past_keys, past_values = self.context[slot]
        grouped = torch.unflatten(queries, 2, (keys.shape[2], -1))
        scores = torch.cat(
            [
                torch.einsum("brhgd,chd->hgbrc", grouped, past_keys),
                torch.einsum("brhgd,bkhd->hgbrk", grouped, keys),
            ],
            dim=-1,
        )
        key_positions = torch.cat([past.expand(len(positions), -1), positions], dim=-1)[:, None]
        distances = positions[:, :, None] - key_positions
        visible = (distances >= 0) | (not self.settings.causal)
        visible[:, :, : len(past)] = (past < positions[:, :1])[:, None]
        if self.settings.window:
            visible &= distances.abs() < self.settings.window
        shares = (scores + torch.where(visible, 0.0, -torch.inf)).softmax(-1)
        of_past, of_block = shares.split_with_sizes([len(past), keys.shape[1]], dim=-1)
        heads = torch.einsum("hgbrc,chd->brhgd", of_past, past_values)
        heads = heads + torch.einsum("hgbrk,bkhd->brhgd", of_block, values)
        return heads.flatten(0, 1).flatten(1, 2)

    def _keys_values(self, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys = _normalize(self._heads(rows, self.weights.key), self.weights.key_norm)
        return self._rotate(keys, positions), self._heads(rows, self.weights.value)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        return ops.rotate(heads, positions, self.settings.rotary, torch.float32)

    def _heads(self, rows: Tensor, matrix: Matrix) -> Tensor:
        return torch.unflatten(_project(rows, matrix), 1, (-1, self.settings.head_dim))


def _positions(spans: Sequence[Span], device: torch.device) -> Tensor:
    ranges = (range(span.first_position, span.first_position + span.rows) for span in spans)
    return torch.tensor(list(itertools.chain.from_iterable(ranges)), device=device)


def _project(rows: Tensor, matrix: Matrix) -> Tensor:
    assert isinstance(matrix, FloatMatrix)
    return functional.linear(rows, matrix.values)


def _normalize(rows: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return rows
    return functional.rms_norm(rows.float(), norm.weight.shape, norm.weight, norm.epsilon)
