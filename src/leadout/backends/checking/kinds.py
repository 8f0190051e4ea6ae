"""The kinds of block that a model has, and a small random block of each for the self-check."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import torch
from torch import Tensor

from leadout.backends.checking.judging import SHORT_ROWS
from leadout.backends.checking.samples import Samples
from leadout.backends.coding import AFFINE_KINDS, LONGEST_BLOCK, Coding, coding_of
from leadout.backends.interface import (
    DELTA_TAPS,
    Activations,
    AttentionBlock,
    AttentionSettings,
    AttentionWeights,
    Backend,
    Block,
    DeltaSettings,
    DeltaWeights,
    Experts,
    Mlp,
    Norm,
    Routing,
)
from leadout.backends.paging import PAGE_TOKENS, PagedCache, pages_for
from leadout.backends.reference import ops
from leadout.quant.formats import KEPT_FORMATS

# A longer window runs the same binaries, and the reference would take long over it.
_LONGEST_WINDOW = 512
_BEYOND_THE_WINDOW = 100


@dataclass(frozen=True)
class ProductKind:
    coding: Coding
    # Whether it has fewer outputs than inputs.
    narrows: bool
    width: ClassVar[int] = 4 * LONGEST_BLOCK

    def build(self, backend: Backend, samples: Samples) -> Block:
        outputs = self.width // 4 if self.narrows else self.width
        project = backend.linear(samples.matrix(self.coding, outputs, self.width))

        def add(hidden: Activations, spans: Tensor) -> Activations:
            parts = hidden.reshape(hidden.shape[0], -1, outputs) + project(hidden)[:, None]
            return parts.reshape(hidden.shape)

        return add


@dataclass(frozen=True)
class AttentionKind:
    """All that decides which binaries an attention block runs, with as few key heads as will do."""

    width: int
    # Of the queries, keys, values and gates: each one's coding and outputs.
    inputs: tuple[tuple[Coding, int], ...]
    output: Coding
    head_norms: tuple[bool, bool]
    settings: AttentionSettings
    cache_dtype: torch.dtype
    # Of the two sequences together. The first goes beyond the window.
    rows: int

    @classmethod
    def of(
        cls, weights: AttentionWeights, settings: AttentionSettings, cache: PagedCache, rows: int
    ) -> "AttentionKind":
        kv_heads = weights.key.shape[0] // settings.head_dim
        matrices = filter(None, (weights.query, weights.key, weights.value, weights.gate))
        window = settings.window and min(settings.window, _LONGEST_WINDOW)
        # The output matrix takes whole blocks.
        group, block = weights.query.shape[0] // kv_heads, input_block(coding_of(weights.output))
        kept = min(kv_heads, max(block // math.gcd(block, group), 2))
        return cls(
            weights.key.shape[1],
            tuple((coding_of(m), m.shape[0] // kv_heads * kept) for m in matrices),
            coding_of(weights.output),
            (weights.query_norm is not None, weights.key_norm is not None),
            replace(settings, window=window, score_scale=settings.head_dim**-0.5 / 2),
            cache.dtype,
            max(rows, (window or 0) + _BEYOND_THE_WINDOW + SHORT_ROWS),
        )

    @property
    def codings(self) -> list[Coding]:
        return [self.output, *(coding for coding, _ in self.inputs)]

    def build(self, backend: Backend, samples: Samples) -> AttentionBlock:
        query, key, value, *gate = (samples.matrix(*each, self.width) for each in self.inputs)
        norms = [samples.norm(self.settings.head_dim) if has else None for has in self.head_norms]
        weights = AttentionWeights(
            input_norm=samples.norm(self.width),
            query=query,
            key=key,
            value=value,
            output=samples.matrix(self.output, self.width, query.shape[0]),
            query_norm=norms[0],
            key_norm=norms[1],
            gate=gate[0] if gate else None,
        )
        pages = 2 * -(-self.rows // PAGE_TOKENS)
        table = torch.arange(pages, dtype=torch.int32).flip(0).view(2, -1).to(backend.device)
        cache = PagedCache(page_table=table, pages=pages, dtype=self.cache_dtype)
        if self.cache_dtype == torch.float8_e4m3fn:
            cache = replace(cache, key_scale=0.125, value_scale=0.0625)
        return backend.attention(weights, self.settings, cache, 0.5)


@dataclass(frozen=True)
class DeltaKind:
    """All that decides which binaries a delta net runs, with as few key heads as will do."""

    width: int
    # Of its matrices, in the order of `DeltaWeights`.
    codings: tuple[Coding, ...]
    settings: DeltaSettings
    rows: int

    @classmethod
    def of(cls, weights: DeltaWeights, settings: DeltaSettings, rows: int) -> "DeltaKind":
        matrices = weights.convolved, weights.gate, weights.decay, weights.strength, weights.output
        group, block = (
            settings.value_heads // settings.key_heads,
            input_block(coding_of(matrices[-1])),
        )
        kept = min(settings.key_heads, max(block // math.gcd(block, group * settings.head_dim), 2))
        few = replace(settings, key_heads=kept, value_heads=kept * group)
        return cls(weights.gate.shape[1], tuple(map(coding_of, matrices)), few, rows)

    def build(self, backend: Backend, samples: Samples) -> Block:
        heads, dim = self.settings.value_heads, self.settings.head_dim
        channels = (2 * self.settings.key_heads + heads) * dim
        inputs = zip(self.codings, (channels, heads * dim, heads, heads), strict=False)
        convolved, gate, decay, strength = (samples.matrix(*each, self.width) for each in inputs)
        convolution = samples.normal(DELTA_TAPS, channels) / 2
        weights = DeltaWeights(
            input_norm=samples.norm(self.width),
            convolved=convolved,
            gate=gate,
            decay=decay,
            strength=strength,
            output=samples.matrix(self.codings[-1], self.width, heads * dim),
            convolution=convolution,
            rates=-torch.logspace(-2, -1, heads),
            decay_bias=samples.normal(heads),
            # The norm would magnify the rounding of a result that happens to be near zero.
            output_norm=replace(samples.norm(dim), epsilon=1e-3),
        )
        table = torch.zeros(3, pages_for(self.rows), dtype=torch.int32)
        table[1:, 1], table[2, 0] = 2, PAGE_TOKENS  # as `resumed_with_drafts` wants it
        cache = PagedCache(
            page_table=table.to(backend.device), pages=2, dtype=torch.float32, draft_rows=15
        )
        return backend.delta_net(weights, self.settings, cache, 0.5)


@dataclass(frozen=True)
class MlpKind:
    """All that decides which binaries a feed-forward block runs."""

    width: int
    shared: tuple[Coding, ...]
    # With the codings of the router and of an expert.
    routed: tuple[Routing, Coding, tuple[Coding, ...]] | None = None
    shared_gate: Coding | None = None

    @classmethod
    def of(
        cls, norm: Norm | None, experts: Experts | None, shared: Mlp | None
    ) -> tuple["MlpKind", Experts | None]:
        """It reads the first expert, so it also returns the experts as they were."""
        width = len(norm.weight) if norm else cast(Mlp, shared).gate.shape[1]
        kind = cls(width, codings_of(shared) if shared else ())
        if not experts:
            return kind, None
        mlps = iter(experts.mlps)
        first = next(mlps)
        routed = experts.routing, coding_of(experts.router), codings_of(first)
        gate = coding_of(experts.shared_gate) if experts.shared_gate else None
        kind = replace(kind, routed=routed, shared_gate=gate)
        return kind, replace(experts, mlps=itertools.chain([first], mlps))

    @property
    def name(self) -> str:
        return f"the {'/'.join(dict.fromkeys(each.kind for each in self.codings))} MLP"

    @property
    def codings(self) -> list[Coding]:
        return [*self.shared, *(self.routed[2] if self.routed else ())]

    def build(self, backend: Backend, samples: Samples) -> Block:
        norm, experts = self._norm_and_experts(samples)
        shared = (
            samples.mlp(self.shared, self.width, narrowest(self.shared[-1]))
            if self.shared
            else None
        )
        return backend.feed_forward(norm, experts, shared, 0.5)

    def clear_rows(self, count: int) -> Tensor:
        return clear_rows(Samples(seed=2), *self._norm_and_experts(Samples()), count)

    def _norm_and_experts(self, samples: Samples) -> tuple[Norm, Experts | None]:
        norm = samples.norm(self.width)
        if not self.routed:
            return norm, None
        routing, router, each = self.routed
        count = routing.top_k + 1
        # A bias as large as the differences between scores, so that both decide.
        bias = samples.normal(count) / (10 if routing.score == "sigmoid" else 10 * count)
        mlps = [samples.mlp(each, self.width, narrowest(each[-1])) for _ in range(count)]
        experts = Experts(routing, samples.matrix(router, count, self.width), bias, mlps)
        gate = samples.matrix(self.shared_gate, 1, self.width) if self.shared_gate else None
        return norm, replace(experts, shared_gate=gate)


def clear_rows(samples: Samples, norm: Norm, experts: Experts | None, count: int) -> Tensor:
    """Inputs whose routing is far from a tie, so that rounding cannot change their experts."""
    rows = samples.normal(4 * count, len(norm.weight))
    if not experts:
        return rows[:count]
    logits = ops.project(ops.normalize(rows, norm), experts.router)
    ranking = ops.score_experts(logits, experts.routing, experts.selection_bias)[1]
    last_chosen, left_out = ranking.topk(experts.routing.top_k + 1).values[:, -2:].unbind(1)
    return rows[(last_chosen - left_out).topk(count).indices.sort().values]


def input_block(coding: Coding) -> int:
    """A sample's inputs are a multiple of it."""
    if coding.kind in AFFINE_KINDS:
        return coding.block
    return KEPT_FORMATS[coding.kind].stored_weights if coding.kind in KEPT_FORMATS else 1


def narrowest(coding: Coding) -> int:
    """The fewest inputs that make whole steps."""
    return max(LONGEST_BLOCK, input_block(coding))


def codings_of(mlp: Mlp) -> tuple[Coding, ...]:
    return coding_of(mlp.gate), coding_of(mlp.up), coding_of(mlp.down)
