"""Binding weights for MLX. Calls only add to a lazy graph, which reading a pick evaluates."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import mlx.core as mx
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.cpu.backend import CpuBackend
from leadout.backends.interface import (
    AttentionBlock,
    AttentionSettings,
    AttentionWeights,
    Backend,
    Block,
    DeltaSettings,
    DeltaWeights,
    Embedding,
    Experts,
    Linear,
    Mlp,
    Norm,
    Pick,
    Picked,
    Ranking,
    RowNorm,
    Taps,
)
from leadout.backends.mlx import ops
from leadout.backends.mlx.attention import Attention
from leadout.backends.mlx.cache import PageGroup
from leadout.backends.mlx.convolution import Convolution
from leadout.backends.mlx.copier import GroupCopier, StateLayers
from leadout.backends.mlx.delta_net import DeltaNet
from leadout.backends.mlx.feed_forward import FeedForward
from leadout.backends.mlx.graph import Graph
from leadout.backends.mlx.memory import SPARE_BYTES
from leadout.backends.mlx.passes import Passes
from leadout.backends.mlx.picking import pick_tokens
from leadout.backends.mlx.weights import Weights
from leadout.backends.page_copy import PageCopier
from leadout.backends.paging import STATE, CacheGroup, PagedCache
from leadout.backends.taps import keeping_taps
from leadout.quant.matrices import Matrix
from leadout.version import installed_version


class MlxBackend(Backend):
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
        self.is_asynchronous = True
        self.converter = CpuBackend().converter  # the memory is the host's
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

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        own = Weights.of(table, self.dtype)
        return lambda tokens, scale: own.look_up(mx.array(tokens.numpy())) * scale, self._linear(
            own
        )

    def norm(self, norm: Norm | None) -> RowNorm:
        normalize = ops.normalizer(norm)

        def run(hidden: mx.array, rows: Tensor | None = None) -> mx.array:
            return normalize(hidden if rows is None else hidden[mx.array(rows.numpy())])

        return run

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> AttentionBlock:
        key = cache.page_table.data_ptr(), settings.window is None
        if not (passes := self._passes.get(key)):
            passes = self._passes[key] = Passes(PageGroup(cache, self._graph))
        return Attention(self._graph, passes, weights, settings, cache, output_scale, self.dtype)

    def delta_net(
        self, weights: DeltaWeights, settings: DeltaSettings, cache: PagedCache, output_scale: float
    ) -> Block:
        return DeltaNet(self._graph, weights, settings, cache, output_scale, self.dtype)

    def page_copier(self, mixers: Mapping[CacheGroup, Sequence[Block]]) -> PageCopier:
        return GroupCopier(
            {
                group: StateLayers(cast(Sequence[DeltaNet], blocks))
                if group == STATE
                else cast(Attention, blocks[0]).passes.group
                for group, blocks in mixers.items()
            }
        )

    def feed_forward(
        self, norm: Norm | None, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        return FeedForward(self._graph, norm, experts, shared, output_scale, self.dtype)

    def convolution(self, base: Tensor, side: int) -> Convolution:
        return Convolution(base, side)

    def taps(self, norms: Sequence[Norm | None], max_rows: int, width: int) -> Taps:
        def narrowed(normalize: Callable[[mx.array], mx.array]) -> Callable[[mx.array], mx.array]:
            return lambda hidden: normalize(hidden).astype(self.dtype)

        own = [narrowed(ops.normalizer(norm)) for norm in norms]
        return keeping_taps(own, lambda parts: mx.concatenate(parts, 1))

    def chain(self, blocks: Sequence[Block]) -> Block:
        mx.clear_cache()  # what loading left behind
        layers = super().chain(blocks)

        def run(hidden: mx.array, spans: Tensor) -> mx.array:
            self._graph.include(hidden := _spoil_later_rows(layers(hidden, spans), spans))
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

    def rank(self, logits: mx.array, count: int) -> Callable[[], Ranking]:
        columns = mx.argpartition(-logits, count - 1, 1)[:, :count].astype(mx.int32)
        parts = columns, mx.take_along_axis(logits, columns, 1), mx.logsumexp(logits, 1)
        readers = list(map(self._graph.reader, parts))
        return lambda: Ranking(*(read() for read in readers))

    def fetch(self, rows: mx.array) -> Callable[[], NDArray[np.float32]]:
        return self._graph.reader(rows)

    def _linear(self, matrix: Weights) -> Linear:
        def project(rows: mx.array, scale: float = 1.0) -> mx.array:
            product = matrix.unscaled(rows.astype(self.dtype)) * (matrix.factor * scale)
            self._graph.include(product)
            return product

        return project


def _spoil_later_rows(hidden: mx.array, spans: Tensor) -> mx.array:
    """A row that is not finite turns the rest of its span to NaN. An 8-bit cache would hide it."""
    first_rows, counts = spans.numpy()[:, :2].T
    if counts.max() == 1:
        return hidden
    is_faulty = (~mx.isfinite(hidden.sum(1))).astype(mx.int32)
    faults = mx.cumsum(is_faulty)
    earlier = (faults - is_faulty)[mx.array(np.repeat(first_rows, counts))]
    return mx.where((faults > earlier)[:, None], mx.nan, hidden)
