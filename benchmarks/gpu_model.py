"""A Laguna and its drafter with random weights, made on the device and never on disk."""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace as Parts

import torch

from leadout.backends.cuda.weights import Coding
from leadout.backends.interface import (
    PAGE_TOKENS,
    AttentionSettings,
    AttentionWeights,
    Experts,
    PagedCache,
    Rotary,
    Routing,
)
from leadout.models.batch import BatchBuffer, Segment
from leadout.models.decoder import Decoder
from leadout.models.dflash import DFlash, Features
from leadout.models.shard import Shard

FP8 = torch.float8_e4m3fn
BF16, INT8, NVFP4 = Coding("bf16"), Coding("8bit", 32, torch.float16), Coding("nvfp4", 16, FP8)
DRAFT_BLOCK = 16


@dataclass(frozen=True)
class Shape:
    """Laguna-S-2.1's, with the default 8-bit dense weights."""

    layers: int = 48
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
    vocabulary: int = 100_352
    draft_layers: int = 6
    taps: int = 6
    dense_coding: Coding = INT8
    expert_coding: Coding = NVFP4
    cache_dtype: torch.dtype = FP8


TINY = Shape(2, 64, 32, 1, 2, 3, 20, 64, 64, 3, 2, 96, 1, 1)


@dataclass
class Work:
    """What a pass has to read and to multiply."""

    dense_bytes: int = 0
    row_operations: int = 0
    expert_bytes: int = 0  # of one


class RandomBinder:
    """Stands in for `Binder`. A layout's matrices are their shapes, and its norms their widths."""

    def __init__(self, backend, samples, shape, positions):
        self.backend, self.chain, self.shard, self.work = backend, backend.chain, Shard(), Work()
        self._samples, self._shape = samples, shape
        pages = -(-positions // PAGE_TOKENS)
        table = torch.arange(pages, dtype=torch.int32, device=backend.device).flip(0)[None]
        scale = 2**-5 if shape.cache_dtype == FP8 else 1.0
        self._cache = PagedCache(
            page_table=table,
            pages=pages,
            dtype=shape.cache_dtype,
            key_scale=scale,
            value_scale=scale,
        )

    def embedding(self, size):
        return self.backend.embedding(self._samples.matrix(BF16, *size))

    def linear(self, size):
        return self.backend.linear(self._matrix(*size))

    def norm(self, width):
        return self.backend.norm(width and self._samples.norm(width))

    def tap(self, width, out):
        return self.backend.tap(self._samples.norm(width), out)

    def context_writer(self, layout, attentions):
        fuse = self._samples.matrix(self._shape.dense_coding, *layout.fuse.shape)
        norm = self._samples.norm(self._shape.hidden)
        return self.backend.context_writer(fuse, norm, attentions, through_input_norms=True)

    def attention(self, layout, output_scale, context_gain=None):
        shape, norm = self._shape, self._samples.norm
        width, kv_width = layout.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        weights = AttentionWeights(
            input_norm=norm(shape.hidden),
            query=self._matrix(width, shape.hidden),
            key=self._matrix(kv_width, shape.hidden),
            value=self._matrix(kv_width, shape.hidden),
            output=self._matrix(shape.hidden, width),
            query_norm=norm(shape.head_dim),
            key_norm=norm(shape.head_dim),
            gate=self._matrix(layout.heads, shape.hidden, BF16),
        )
        return self.backend.attention(weights, layout.settings, self._cache, output_scale)

    def feed_forward(self, layer, role, output_scale):
        shape, samples, experts = self._shape, self._samples, None
        if layer.routed:
            # Each expert has its own memory, so repeating a few changes no timing.
            codings, sizes = (shape.expert_coding,) * 3, (shape.hidden, shape.expert_inner)
            mlps = [samples.mlp(codings, *sizes) for _ in range(3)]
            self.work.expert_bytes = 3 * mlps[0].gate.nbytes
            self.work.row_operations += 6 * shape.top_k * shape.hidden * shape.expert_inner
            experts = Experts(
                Routing(top_k=shape.top_k, score="sigmoid", normalize=True, scale=2.5),
                self._matrix(shape.experts, shape.hidden, BF16),
                samples.normal(shape.experts) / 100,
                itertools.islice(itertools.cycle(mlps), shape.experts),
            )
        inner = shape.expert_inner if layer.routed else shape.dense_inner
        shared = samples.mlp((shape.dense_coding,) * 3, shape.hidden, inner)
        self._count(shared.gate, shared.up, shared.down)
        return self.backend.feed_forward(samples.norm(shape.hidden), experts, shared, output_scale)

    def _matrix(self, outputs, inputs, coding=None):
        matrix = self._samples.matrix(coding or self._shape.dense_coding, outputs, inputs)
        self._count(matrix)
        return matrix

    def _count(self, *matrices):
        self.work.dense_bytes += sum(matrix.nbytes for matrix in matrices)
        self.work.row_operations += sum(2 * each.shape[0] * each.shape[1] for each in matrices)


class RandomLaguna:
    def __init__(self, backend, samples, shape, positions):
        self.backend, self.shape = backend, shape
        binder, table = (
            RandomBinder(backend, samples, shape, positions),
            (shape.vocabulary, shape.hidden),
        )
        common = {"final_norm": shape.hidden, "embedding_scale": 1.0, "logit_scale": 1.0}
        layers = [layer_layout(shape, index % 4 > 0, index > 0) for index in range(shape.layers)]
        target = Parts(layers=layers, embedding=table, head=table, residual_scale=1.0, **common)
        draft = Parts(
            layers=[layer_layout(shape, True, False)] * shape.draft_layers,
            taps=[(index + 1) * shape.layers // shape.taps - 1 for index in range(shape.taps)],
            tap_norms=[shape.hidden] * shape.taps,
            fuse=Parts(shape=(shape.hidden, shape.taps * shape.hidden)),
            block_size=DRAFT_BLOCK,
            mask_token=12,
            normalizes_context=True,
            **dict.fromkeys(("embedding", "head", "token_offsets")),
            **common,
        )
        features = Features(draft, binder, positions)
        self.decoder = Decoder(target, binder, features.taps)
        self.work, binder.work = binder.work, Work()
        self.drafter = DFlash(draft, binder, self.decoder, features, shape.vocabulary)
        self.draft_work = binder.work
        self._attentions = [layer.attention for layer in layers]
        self._buffer = BatchBuffer(positions, backend.device)

    def round(self, position, tokens, outputs):
        batch = self._buffer.fill([Segment(0, position, tokens, outputs)])
        logits = self.decoder(batch)
        self.drafter.write_context(batch)
        return logits

    def draft(self, position):
        block = [5] + [self.drafter.mask_token] * (DRAFT_BLOCK - 1)
        return self.drafter(self._buffer.fill([Segment(0, position, block, DRAFT_BLOCK - 1)]))

    def cache_bytes(self, position):
        """What a row at this position reads."""
        token = 2 * self.shape.kv_heads * self.shape.head_dim * self.shape.cache_dtype.itemsize
        return token * sum(
            min(each.settings.window or position, position) for each in self._attentions
        )

    def prefill_operations(self, rows):
        """The head counts for no row."""
        shape = self.shape
        total = rows * (self.work.row_operations - 2 * shape.vocabulary * shape.hidden)
        for each in self._attentions:
            seen = sum(min(row + 1, each.settings.window or rows) for row in range(rows))
            total += 4 * each.heads * shape.head_dim * seen
        return total


def layer_layout(shape, slides, routed):
    pairs, base = (shape.head_dim // 2, 1e4) if slides else (shape.head_dim // 4, 5e5)
    settings = AttentionSettings(
        head_dim=shape.head_dim,
        rotary=Rotary(tuple(base ** (-i / pairs) for i in range(pairs)), 1.0 if slides else 1.35),
        score_scale=shape.head_dim**-0.5,
        window=shape.window if slides else None,
    )
    heads = shape.window_heads if slides else shape.full_heads
    return Parts(attention=Parts(heads=heads, settings=settings), routed=routed)
