"""The two halves of a layer."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from leadout.backends.interface import AttentionSettings, AttentionWeights, Experts, Mlp, Norm, Span
from leadout.backends.paging import PAGE_TOKENS, PagedCache
from leadout.backends.reference import ops


class Attention:
    """Gradients reach the rows of a call, and not what earlier calls left in the cache."""

    def __init__(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> None:
        self._weights = weights
        self._settings = settings
        self._cache = cache
        self._output_scale = output_scale
        device = cache.page_table.device
        kv_heads = weights.key.shape[0] // settings.head_dim
        # [token, key or value, head, channel]. Only written tokens are ever read.
        shape = (cache.pages * PAGE_TOKENS, 2, kv_heads, settings.head_dim)
        self._storage = torch.empty(shape, dtype=cache.dtype, device=device)
        self._is_int8 = cache.dtype == torch.int8
        scales = torch.tensor([cache.key_scale, cache.value_scale], device=device).view(2, 1, 1)
        self._scales = scales.expand(*shape[:3], 1)
        parts = [self._storage]
        if self._is_int8:
            self._scales = torch.empty(*shape[:3], 1, device=device)
            parts.append(self._scales)
        self.pages = [part.view(cache.pages, -1).view(torch.uint8) for part in parts]

    def __call__(self, hidden: Tensor, spans: Tensor) -> Tensor:
        weights, settings = self._weights, self._settings
        normed = ops.normalize(hidden, weights.input_norm)
        queries = ops.normalize(self._heads(ops.project(normed, weights.query)), weights.query_norm)
        attended = []
        for span, positions, fresh, faulty in self._store(normed, spans):
            first = max(span.first_position - settings.window + 1, 0) if settings.window else 0
            earlier = torch.arange(first, span.first_position, device=hidden.device)
            tokens = self._tokens(span, earlier)
            cached = self._storage[tokens].float() * self._scales[tokens]
            keys, values = torch.cat([cached, fresh]).unbind(1)
            own = ops.rotate(
                queries.narrow(0, span.first_row, span.rows), positions, settings.rotary
            )
            if self._is_int8:
                codes, scales = ops.round_to_int8(own := ops.hadamard(own))
                own = codes * scales + (own - own.detach())
            distances = positions[:, None] - torch.cat([earlier, positions])
            # The cache holds zeros for a faulty row, so the rows from there on become NaN here.
            spoiled = faulty.cumsum(0)[:, None, None] > 0
            result = ops.attend(own, keys, values, distances, settings)
            attended.append(result.masked_fill(spoiled, torch.nan))
        heads = torch.cat(attended)
        if weights.gate is not None:
            logits = ops.project(normed, weights.gate).double()
            gates = getattr(torch.nn.functional, settings.gate_function)(logits)
            heads = heads * torch.unflatten(gates.float(), 1, (heads.shape[1], -1))
        return hidden + ops.project(heads.flatten(1), weights.output) * self._output_scale

    def write_context(self, rows: Tensor, spans: Tensor, *, normalize: bool) -> None:
        norm = self._weights.input_norm if normalize else None
        list(self._store(ops.normalize(rows, norm), spans))

    def _heads(self, rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 1, (-1, self._settings.head_dim))

    def _tokens(self, span: Span, positions: Tensor) -> Tensor:
        pages = self._cache.page_table[span.slot, positions // PAGE_TOKENS]
        return pages * PAGE_TOKENS + positions % PAGE_TOKENS

    def _store(
        self, normed: Tensor, spans: Tensor
    ) -> Iterator[tuple[Span, Tensor, Tensor, Tensor]]:
        """Cache each span's keys and values, and yield them as the cache will give them back.

        Last comes which rows were not finite. Earlier rows multiply those too, if only by zero.
        """
        weights = self._weights
        keys = ops.normalize(self._heads(ops.project(normed, weights.key)), weights.key_norm)
        values = self._heads(ops.project(normed, weights.value))
        for span in map(Span._make, spans.tolist()):
            rows = slice(span.first_row, span.first_row + span.rows)
            positions = torch.arange(span.rows, device=normed.device) + span.first_position
            turned = ops.rotate(keys[rows], positions, self._settings.rotary)
            exact = torch.stack(
                [ops.hadamard(turned) if self._is_int8 else turned, values[rows]], 1
            )
            faulty = ~exact.isfinite().flatten(1).all(1)
            exact = exact.masked_fill(faulty[:, None, None, None], 0)
            stored = self._write(self._tokens(span, positions), exact.detach())
            # The rounded values, with the gradient of the exact ones.
            yield span, positions, stored + (exact - exact.detach()), faulty

    def _write(self, tokens: Tensor, heads: Tensor) -> Tensor:
        if self._is_int8:
            stored, self._scales[tokens] = ops.round_to_int8(heads)
        else:
            limit = torch.finfo(self._cache.dtype).max
            stored = (heads / self._scales[tokens]).clamp(-limit, limit).to(self._cache.dtype)
        self._storage[tokens] = stored
        return stored.float() * self._scales[tokens]


class FeedForward:
    def __init__(
        self,
        norm: Norm | None,
        experts: Experts | None,
        shared: Mlp | None,
        output_scale: float,
        count_experts: Callable[[int], None],
    ) -> None:
        self._norm = norm
        self._experts = experts
        self._mlps = list(experts.mlps) if experts else []
        self._shared = shared
        self._output_scale = output_scale
        self._count_experts = count_experts

    def __call__(self, hidden: Tensor, spans: Tensor) -> Tensor:
        normed = ops.normalize(hidden, self._norm)
        total = ops.swiglu(normed, self._shared) if self._shared else torch.zeros_like(hidden)
        if experts := self._experts:
            if experts.shared_gate:
                total = total * ops.project(normed, experts.shared_gate).double().sigmoid().float()
            logits = ops.project(normed, experts.router)
            chosen, weights = ops.route(logits, experts.routing, experts.selection_bias)
            distinct = torch.unique(chosen).tolist()
            self._count_experts(len(distinct))
            for expert in distinct:
                rows, places = torch.where(chosen == expert)
                result = ops.swiglu(normed[rows], self._mlps[expert])
                total = total.index_add(0, rows, result * weights[rows, places, None])
        return hidden + total * self._output_scale
