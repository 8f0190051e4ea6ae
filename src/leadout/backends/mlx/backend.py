"""Binding weights for MLX. Calls only add to a lazy graph, which reading a pick evaluates."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor

from leadout.backends.cpu.backend import CpuBackend
from leadout.backends.interface import (
    AttentionSettings,
    AttentionWeights,
    Block,
    ContextWriter,
    Embedding,
    Experts,
    ExpertTiers,
    Linear,
    Mlp,
    Norm,
    Offload,
    Pick,
    Picked,
    RowNorm,
    Taps,
)
from leadout.backends.mlx import ops
from leadout.backends.mlx.attention import Attention
from leadout.backends.mlx.cache import GroupCopier, PageGroup
from leadout.backends.mlx.feed_forward import FeedForward
from leadout.backends.mlx.graph import Graph
from leadout.backends.mlx.memory import SPARE_BYTES
from leadout.backends.mlx.passes import Passes
from leadout.backends.mlx.picking import pick_tokens
from leadout.backends.mlx.weights import Weights
from leadout.backends.page_copy import PageCopier
from leadout.backends.paging import CacheGroup, PagedCache
from leadout.quant.matrices import BlockMatrix, FloatMatrix, Matrix
from leadout.version import installed_version


class MlxBackend:
    """The residual stream is FP32. Products and the cache have `dtype`.

    That is BF16 under Metal, and FP32 on MLX's CPU device, which has no BF16 product for experts.
    """

    def __init__(self, dtype: mx.Dtype | None = None) -> None:
        on_gpu, info = mx.default_device() == mx.gpu, mx.device_info()
        self.dtype = dtype or (mx.bfloat16 if on_gpu else mx.float32)
        hardware = info["device_name"] if on_gpu else "MLX's CPU device"
        self.description = f"mlx back end, {hardware}"
        self.arithmetic = (
            f"mlx {installed_version('mlx')}, {info['device_name']}, {on_gpu}, {self.dtype}"
        )
        self.device = torch.device("cpu")
        self.uploader = None
        self.is_asynchronous = True
        self._graph = Graph()
        self._passes = weakref.WeakValueDictionary[tuple[int, bool], Passes]()
        mx.set_cache_limit(SPARE_BYTES)
        # Or macOS would page the weights out between rounds.
        if working_set := info.get("max_recommended_working_set_size"):
            mx.set_wired_limit(int(working_set))

    @property
    def experts_read(self) -> int:
        return self._graph.experts_read

    def wait(self) -> None:
        self._graph.evaluate()

    def leave_thread(self) -> None:
        """MLX would else clear up after the thread has been joined, and abort Python's exit."""
        mx.clear_cache()
        mx.clear_streams()

    def peak_magnitude(self, matrix: FloatMatrix) -> float:
        return self._converter.peak_magnitude(matrix)

    def to_nvfp4(self, matrix: FloatMatrix, global_scale: float) -> BlockMatrix:
        return self._converter.to_nvfp4(matrix, global_scale)

    def to_int8(self, matrix: FloatMatrix) -> BlockMatrix:
        return self._converter.to_int8(matrix)

    def embedding(self, table: Matrix) -> Embedding:
        return self._embedding(Weights.of(table, self.dtype))

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        own = Weights.of(table, self.dtype)
        return self._embedding(own), self._linear(own)

    def norm(self, norm: Norm | None) -> RowNorm:
        normalize = ops.normalizer(norm)

        def run(hidden: mx.array, rows: Tensor | None = None) -> mx.array:
            return normalize(hidden if rows is None else hidden[mx.array(rows.numpy())])

        return run

    def linear(self, matrix: Matrix) -> Linear:
        return self._linear(Weights.of(matrix, self.dtype))

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> Block:
        key = cache.page_table.data_ptr(), settings.window is None
        if not (passes := self._passes.get(key)):
            passes = self._passes[key] = Passes(PageGroup(cache, self._graph))
        return Attention(self._graph, passes, weights, settings, cache, output_scale, self.dtype)

    def page_copier(self, attentions: Mapping[CacheGroup, Sequence[Block]]) -> PageCopier:
        return GroupCopier({group: _own(own)[0].passes.group for group, own in attentions.items()})

    def offload(self, offload: Offload, mlps: Iterable[Mlp]) -> ExpertTiers:
        raise AssertionError("no plan gives the mlx back end a slow tier")

    def feed_forward(
        self, norm: Norm, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        return FeedForward(self._graph, norm, experts, shared, output_scale, self.dtype)

    def taps(self, norms: Sequence[Norm | None], max_rows: int, width: int) -> Taps:
        latest: dict[int, mx.array] = {}

        def tap(index: int, normalize: Callable[[mx.array], mx.array]) -> Block:
            def keep(hidden: mx.array, spans: Tensor) -> mx.array:
                latest[index] = normalize(hidden).astype(self.dtype)
                return hidden

            return keep

        blocks = [tap(index, ops.normalizer(norm)) for index, norm in enumerate(norms)]
        return Taps(blocks, lambda _: mx.concatenate([latest[i] for i in range(len(norms))], 1))

    def context_writer(
        self, fuse: Matrix, norm: Norm, layers: Sequence[Block], *, through_input_norms: bool
    ) -> ContextWriter:
        own = Weights.of(fuse, self.dtype)
        return _Context(own, ops.normalizer(norm), _own(layers), through_input_norms)

    def chain(self, blocks: Sequence[Block]) -> Block:
        mx.clear_cache()  # what loading left behind

        def run(hidden: mx.array, spans: Tensor) -> mx.array:
            for block in blocks:
                hidden = block(hidden, spans)
            self._graph.include(hidden := _spoil_later_rows(hidden, spans))
            return hidden

        return run

    def pick(
        self,
        logits: mx.array,
        picks: Sequence[Pick],
        *,
        tokens: Tensor | None = None,
        confidence: bool = False,
    ) -> Sequence[Picked]:
        return pick_tokens(self._graph, logits, picks, tokens, confidence)

    @functools.cached_property
    def _converter(self) -> CpuBackend:
        """It has a pool of threads, which the self-check's copy of this back end never needs."""
        return CpuBackend()

    def _embedding(self, table: Weights) -> Embedding:
        return lambda tokens, scale: table.look_up(mx.array(tokens.numpy())) * scale

    def _linear(self, matrix: Weights) -> Linear:
        def project(rows: mx.array, scale: float = 1.0) -> mx.array:
            product = matrix.unscaled(rows.astype(self.dtype)) * (matrix.factor * scale)
            self._graph.include(product)
            return product

        return project


@dataclass(frozen=True)
class _Context:
    fuse: Weights
    normalize: Callable[[mx.array], mx.array]
    layers: Sequence[Attention]
    through_input_norms: bool

    def __call__(self, features: mx.array, spans: Tensor) -> None:
        context = self.normalize(self.fuse(features))
        for layer in self.layers:
            layer.write_context(context, spans, normalize=self.through_input_norms)

    def flush(self, spans: Tensor) -> None:
        """Nothing ever waits."""


def _own(blocks: Sequence[Block]) -> list[Attention]:
    return [block for block in blocks if isinstance(block, Attention)]


def _spoil_later_rows(hidden: mx.array, spans: Tensor) -> mx.array:
    """A row that is not finite turns the rest of its span to NaN. An 8-bit cache would hide it."""
    first_rows, counts = spans.numpy()[:, :2].T
    if counts.max() == 1:
        return hidden
    is_faulty = (~mx.isfinite(hidden.sum(1))).astype(mx.int32)
    faults = mx.cumsum(is_faulty)
    earlier = (faults - is_faulty)[mx.array(np.repeat(first_rows, counts))]
    return mx.where((faults > earlier)[:, None], mx.nan, hidden)
