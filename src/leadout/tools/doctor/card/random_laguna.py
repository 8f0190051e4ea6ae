"""A Laguna and its drafter with random weights, which are drawn on the device and never stored."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from leadout.backends.batch import BatchBuffer, Segment
from leadout.backends.checking.samples import Samples
from leadout.backends.coding import Coding
from leadout.backends.cuda.sizes import STEP, step_bytes
from leadout.backends.interface import Activations, AttentionSettings, Backend, Rotary, Routing
from leadout.backends.paging import FULL, PAGE_TOKENS, CacheGroup, PagedCache
from leadout.checkpoints.stored import StoredMatrix
from leadout.checkpoints.tensors import MAPPED, Reading, StoredTensor
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder, Tap
from leadout.models.dflash import DFlash
from leadout.models.features import Features, Feed
from leadout.models.layout import (
    AttentionLayout,
    DFlashLayout,
    ExpertsLayout,
    LayerLayout,
    MlpLayout,
    ModelLayout,
    NormLayout,
)
from leadout.quant.matrices import Matrix

FP8 = torch.float8_e4m3fn
BF16, INT8, NVFP4 = Coding("bf16"), Coding("8bit", 32, torch.float16), Coding("nvfp4", 16, FP8)
DRAFT_BLOCK = 16
# One layer in so many sees the whole context.
LAYER_PERIOD = 4


@dataclass(frozen=True, kw_only=True)
class LagunaShape:
    """Laguna-S-2.1's, with the default 8-bit dense weights."""

    layers: int = 48
    dense_layers: int = 1
    hidden: int = 3072
    head_dim: int = 128
    kv_heads: int = 8
    full_heads: int = 48
    window_heads: int = 72
    window: int = 512
    dense_inner: int = 12288
    expert_inner: int = 1024
    experts: int = 256
    top_k: int = 10
    # Of the routers' selection bias. Far above 1, every row takes the same experts.
    bias_spread: float = 0.01
    vocabulary: int = 100_352
    draft_layers: int = 6
    taps: int = 6
    dense_coding: Coding = INT8
    expert_coding: Coding = NVFP4
    cache_dtype: torch.dtype = torch.int8


class RandomLaguna:
    """One sequence of up to `positions` tokens. A shape gives the same weights on any back end."""

    def __init__(self, backend: Backend, shape: LagunaShape, positions: int, max_rows: int) -> None:
        self.backend, self.shape, self.max_rows = backend, shape, max_rows
        layouts = _Layouts(shape, backend.device)
        self.layout = layouts.model(positions)
        self.draft_layout = layouts.drafter() if shape.draft_layers else None
        # A window's pages are used in a ring.
        ring = shape.window + max_rows + PAGE_TOKENS
        held = {FULL: positions, CacheGroup("window", shape.window): ring}
        caches = {group: self._cache(positions, tokens) for group, tokens in held.items()}
        binder = Binder(backend=backend, caches=caches)
        self._buffer = BatchBuffer(max_rows, backend.device)
        self._drafter = None
        if self.draft_layout:
            features = Features(self.draft_layout, binder, max_rows)
            self._decoder = Decoder(self.layout, binder, features.taps)
            self._drafter = DFlash(self.draft_layout, binder, self._decoder, features, Feed)
        else:
            # As under a drafter, the last layer is tapped, and so runs whole in every pass.
            [block], _ = binder.taps([None], max_rows, shape.hidden)
            self._decoder = Decoder(self.layout, binder, [Tap(shape.layers - 1, block)])

    def round(self, position: int, tokens: Sequence[int], outputs: int) -> Activations | None:
        batch = self._buffer.fill([Segment(0, position, tokens, outputs)])
        logits = self._decoder(batch)
        if self._drafter:
            self._drafter.context.follow(batch)
        return logits

    def draft(self, position: int) -> Activations:
        assert self._drafter
        block = [0] + [self._drafter.mask_token] * (DRAFT_BLOCK - 1)
        return self._drafter(self._buffer.fill([Segment(0, position, block, DRAFT_BLOCK - 1)]))

    def _cache(self, positions: int, held_tokens: int) -> PagedCache:
        entries, pages = (-(-tokens // PAGE_TOKENS) for tokens in (positions, held_tokens))
        table = torch.arange(entries, dtype=torch.int32).flip(0)[None] % pages
        return PagedCache(
            page_table=table.to(self.backend.device), pages=pages, dtype=self.shape.cache_dtype
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class _DrawnVector(StoredTensor):
    seed: int
    mean: float
    spread: float

    def read(self, reading: Reading = MAPPED) -> Tensor:
        return self.mean + self.spread * Samples(seed=self.seed).normal(*self.shape)


@dataclass(frozen=True, slots=True, kw_only=True)
class _DrawnMatrix(StoredMatrix):
    seed: int
    drawn_as: Coding
    device: torch.device

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * step_bytes(self.drawn_as) // STEP

    def read(self, reading: Reading = MAPPED) -> Matrix:
        return Samples(self.device, seed=self.seed).matrix(self.drawn_as, *self.shape)


class _Layouts:
    def __init__(self, shape: LagunaShape, device: torch.device) -> None:
        self._shape, self._device, self._seeds = shape, device, itertools.count()

    def model(self, positions: int) -> ModelLayout:
        shape = self._shape
        return ModelLayout(
            model_type="laguna",
            max_positions=positions,
            embedding=self._matrix(shape.vocabulary, shape.hidden, BF16),
            layers=[
                self._layer(slides=index % LAYER_PERIOD > 0, routed=index >= shape.dense_layers)
                for index in range(shape.layers)
            ],
            final_norm=self._norm(shape.hidden),
            head=self._matrix(shape.vocabulary, shape.hidden),
        )

    def drafter(self) -> DFlashLayout:
        shape, taps = self._shape, min(self._shape.taps, self._shape.layers)
        return DFlashLayout(
            taps=[(index + 1) * shape.layers // taps - 1 for index in range(taps)],
            tap_norms=[self._norm(shape.hidden) for _ in range(taps)],
            fuse=self._matrix(shape.hidden, taps * shape.hidden),
            context_norm=self._norm(shape.hidden),
            normalizes_context=True,
            layers=[self._layer(slides=True, routed=False) for _ in range(shape.draft_layers)],
            final_norm=self._norm(shape.hidden),
            block_size=DRAFT_BLOCK,
            mask_token=1,
            embedding_scale=1.0,
            logit_scale=1.0,
            embedding=None,
            head=None,
            token_offsets=None,
        )

    def _layer(self, *, slides: bool, routed: bool) -> LayerLayout:
        shape, experts = self._shape, None
        if routed:
            experts = ExpertsLayout(
                Routing(top_k=shape.top_k, score="sigmoid", normalize=True, scale=2.5),
                self._matrix(shape.experts, shape.hidden, BF16),
                [self._mlp(shape.expert_inner, shape.expert_coding) for _ in range(shape.experts)],
                self._vector(shape.experts, 0.0, shape.bias_spread),
            )
        shared = self._mlp(shape.expert_inner if routed else shape.dense_inner, shape.dense_coding)
        return LayerLayout(self._attention(slides), self._norm(shape.hidden), experts, shared)

    def _attention(self, slides: bool) -> AttentionLayout:
        shape, dim = self._shape, self._shape.head_dim
        heads = shape.window_heads if slides else shape.full_heads
        pairs, base = (dim // 2, 1e4) if slides else (dim // 4, 5e5)
        frequencies = tuple(base ** (-pair / pairs) for pair in range(pairs))
        return AttentionLayout(
            settings=AttentionSettings(
                head_dim=dim,
                rotary=Rotary(frequencies, 1.0 if slides else 1.35),
                score_scale=dim**-0.5,
                window=shape.window if slides else None,
            ),
            input_norm=self._norm(shape.hidden),
            query=self._matrix(heads * dim, shape.hidden),
            key=self._matrix(shape.kv_heads * dim, shape.hidden),
            value=self._matrix(shape.kv_heads * dim, shape.hidden),
            output=self._matrix(shape.hidden, heads * dim),
            query_norm=self._norm(dim),
            key_norm=self._norm(dim),
            gate=self._matrix(heads, shape.hidden, BF16),
            cache_scales=(self._vector(1, 2**-5, 0.0), self._vector(1, 2**-5, 0.0)),
        )

    def _mlp(self, inner: int, coding: Coding) -> MlpLayout:
        hidden = self._shape.hidden
        sizes = (inner, hidden), (inner, hidden), (hidden, inner)
        return MlpLayout(*(self._matrix(*size, coding) for size in sizes))

    def _matrix(self, outputs: int, inputs: int, coding: Coding | None = None) -> StoredMatrix:
        return _DrawnMatrix(
            StoredTensor("a random matrix", Path(), torch.bfloat16, (outputs, inputs), 0),
            seed=next(self._seeds),
            drawn_as=coding or self._shape.dense_coding,
            device=self._device,
        )

    def _norm(self, width: int) -> NormLayout:
        return NormLayout(self._vector(width, 1.0, 0.3), 1e-6)

    def _vector(self, width: int, mean: float, spread: float) -> StoredTensor:
        place = "a random vector", Path(), torch.float32, (width,), 0
        return _DrawnVector(*place, seed=next(self._seeds), mean=mean, spread=spread)
