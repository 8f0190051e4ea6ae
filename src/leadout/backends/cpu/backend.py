"""Binding weights for the CPU kernels."""

import functools
import hashlib
import platform
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from pathlib import Path
from typing import Final

import numpy as np
import torch
from torch import Tensor

from leadout.backends.cpu import _native, ops
from leadout.backends.cpu.converter import CpuConverter
from leadout.backends.cpu.cores import default_threads
from leadout.backends.cpu.expert_copy import Restorer, open_copy
from leadout.backends.cpu.expert_file import Packed
from leadout.backends.cpu.packing import Packer, check_width
from leadout.backends.cpu.tiers import DiskTiers
from leadout.backends.interface import (
    AttentionBlock,
    AttentionSettings,
    AttentionWeights,
    Block,
    Convolution,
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
)
from leadout.backends.logprobs import finish_pick
from leadout.backends.offload import ExpertSource, ExpertTiers, Offload
from leadout.backends.paging import PAGE_TOKENS, PagedCache
from leadout.backends.tensors import TensorBackend
from leadout.errors import OptionError
from leadout.quant.matrices import Matrix

MAX_THREADS = 1024

_CACHE_TYPES = {
    torch.bfloat16: _native.CacheType.BFLOAT16,
    torch.float8_e4m3fn: _native.CacheType.FP8,
    torch.int8: _native.CacheType.INT8,
}
# The kernel takes a pick's fields before `forced`. A literal lets mypy check them against the stub.
_NATIVE_PICK_FIELDS: Final = 9


def supported_kernels() -> list[str]:
    """The kernel sets that this processor can run, fastest first."""
    return _native.supported_kernels()


class CpuBackend(TensorBackend):
    def __init__(self, threads: int | None = None, kernels: str | None = None) -> None:
        assert _native.PAGE_TOKENS == PAGE_TOKENS
        threads = threads or default_threads()
        if threads > MAX_THREADS:
            raise OptionError(f"threads must be at most {MAX_THREADS}, not {threads}")
        kernels = kernels or supported_kernels()[0]
        self.device = torch.device("cpu")
        self.description = f"cpu back end, {kernels} kernels, {threads} thread(s)"
        with Path(_native.__file__).open("rb") as file:
            compiled = hashlib.file_digest(file, "sha256").hexdigest()
        # The C library computes the rotary angles.
        self.arithmetic = f"cpu, {kernels}, {compiled}, {platform.libc_ver()}"
        self._kernels = kernels
        self.is_asynchronous = False
        self._runtime = _native.Runtime(kernels, threads)
        self.converter = CpuConverter(self._runtime)
        self._pack = Packer(self._runtime)
        self._tiers: DiskTiers | None = None
        # Layers with the same rotary settings share one table.
        self._rotary = functools.cache(_native.Rotary)
        self._all_tokens = functools.cache(functools.partial(np.arange, dtype=np.int32))

    @property
    def experts_read(self) -> int:
        return self._runtime.experts_read

    def wait(self) -> None:
        """Each call has finished when it returns."""

    def interrupt(self, stop: bool) -> None:
        self._runtime.interrupt(stop)

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        packed, (tokens, width) = self._pack(table), table.shape
        return ops.Embedding(self._runtime, packed, width), ops.Linear(
            self._runtime, packed, tokens
        )

    def norm(self, norm: Norm | None) -> RowNorm:
        return ops.RowNorm(self._runtime, _norm(norm))

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> AttentionBlock:
        check_width(settings.head_dim)
        packed = _native.AttentionWeights(
            input_norm=_norm(weights.input_norm),
            query_norm=_norm(weights.query_norm),
            key_norm=_norm(weights.key_norm),
            query=self._pack(weights.query),
            key=self._pack(weights.key),
            value=self._pack(weights.value),
            output=self._pack(weights.output),
            gate=self._pack(weights.gate) if weights.gate else None,
        )
        attention = _native.Attention(
            self._runtime,
            packed,
            _native.AttentionSettings(
                head_dim=settings.head_dim,
                window=settings.window or 0,
                causal=settings.causal,
                score_scale=settings.score_scale,
                output_scale=output_scale,
                has_sigmoid_gates=settings.gate_function == "sigmoid",
            ),
            self._rotary(settings.rotary.frequencies, settings.rotary.amplitude),
            page_table=cache.page_table.numpy(),
            pages=cache.pages,
            cache_type=_CACHE_TYPES[cache.dtype],
            key_scale=cache.key_scale,
            value_scale=cache.value_scale,
        )
        return ops.Attention(self._runtime, attention)

    def delta_net(
        self, weights: DeltaWeights, settings: DeltaSettings, cache: PagedCache, output_scale: float
    ) -> Block:
        check_width(settings.head_dim)
        packed = _native.DeltaWeights(
            input_norm=_norm(weights.input_norm),
            output_norm=_norm(weights.output_norm),
            convolved=self._pack(weights.convolved),
            gate=self._pack(weights.gate),
            decay=self._pack(weights.decay),
            strength=self._pack(weights.strength),
            output=self._pack(weights.output),
            convolution=weights.convolution.flatten().tolist(),
            rates=weights.rates.tolist(),
            decay_bias=weights.decay_bias.tolist(),
        )
        own = _native.DeltaSettings(
            settings.head_dim, settings.key_heads, settings.is_tiled, cache.draft_rows, output_scale
        )
        native = _native.DeltaNet(self._runtime, packed, own, cache.page_table.numpy(), cache.pages)
        return ops.Mixer(self._runtime, native)

    def offload(self, offload: Offload, mlps: Iterable[Mlp]) -> ExpertTiers:
        source, kernels = offload.source, self._kernels
        assert source
        repack = functools.partial(self._repack, source)
        copy = open_copy(offload, source, self._pack.experts(mlps), repack, self._pack.checksum)
        # This back end is in mid-round then. Nor may its store refer to it, or neither is freed.
        restore = Restorer(copy, lambda at: CpuBackend(1, kernels)._repack(source, at))
        self._tiers = DiskTiers(self._runtime, offload, copy, restore)
        return self._tiers

    def feed_forward(
        self, norm: Norm | None, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        if not norm:
            assert shared
            norm = _neutral_norm(shared.gate.shape[1])
        if experts and experts.may_offload and self._tiers:
            store = self._tiers.store
            first, records = self._tiers.next_layer(experts.router.shape[0])
            mlps = [_native.Mlp(*starmap(self._pack.stored, each.matrices)) for each in records]
        else:
            store, first, mlps = None, 0, list(map(self._mlp, experts.mlps if experts else ()))
        block = _native.FeedForward(
            self._runtime,
            _norm(norm),
            router=self._router(experts) if experts else None,
            experts=mlps,
            shared=self._mlp(shared) if shared else None,
            output_scale=output_scale,
            store=store,
            first_stored=first,
        )
        return ops.Blocks(self._runtime, [block])

    def convolution(self, base: Tensor, side: int) -> Convolution:
        return ops.Convolution(self._runtime, base, side)

    def tap(self, norm: Norm | None, out: Tensor) -> Block:
        return ops.Blocks(self._runtime, [_native.Tap(self._runtime, _norm(norm), out.numpy())])

    def chain(self, blocks: Sequence[Block]) -> Block:
        """Each run of this back end's own blocks is one native call."""
        steps: list[Block] = []
        for block in blocks:
            if steps and isinstance(steps[-1], ops.Blocks) and isinstance(block, ops.Blocks):
                steps[-1] = ops.Blocks(self._runtime, steps[-1].blocks + block.blocks)
            else:
                steps.append(block)
        return steps[0] if len(steps) == 1 else super().chain(steps)

    def pick(
        self,
        logits: Tensor,
        picks: Sequence[Pick],
        *,
        tokens: Tensor | None = None,
        confidence: bool = False,
    ) -> Sequence[Picked]:
        names = self._all_tokens(logits.shape[1]) if tokens is None else tokens.numpy()
        fields = [pick[:_NATIVE_PICK_FIELDS] for pick in picks]
        chosen = _native.pick(self._runtime, logits.numpy(), fields, names, confidence)
        return [
            finish_pick(logits, pick, token, chance, self._rank)
            for pick, (token, chance) in zip(picks, chosen, strict=True)
        ]

    def rank(self, logits: Tensor, count: int) -> Callable[[], Ranking]:
        ranked = [self._rank(logits, row, count) for row in range(logits.shape[0])]
        columns = np.array([best or [0] * count for _, best in ranked], np.int32)
        totals = np.array([total for total, _ in ranked], np.float32)
        ranking = Ranking(columns, np.take_along_axis(logits.numpy(), columns, 1), totals)
        return lambda: ranking

    def _repack(self, source: ExpertSource, number: int) -> Packed:
        return next(self._pack.experts([source.read(self, number)]))

    def _rank(self, logits: Tensor, row: int, count: int) -> tuple[float, list[int]]:
        return _native.rank(self._runtime, logits.numpy(), row, count)

    def _mlp(self, mlp: Mlp) -> _native.Mlp:
        return _native.Mlp(self._pack(mlp.gate), self._pack(mlp.up), self._pack(mlp.down))

    def _router(self, experts: Experts) -> _native.Router:
        routing, bias = experts.routing, experts.selection_bias
        return _native.Router(
            self._pack(experts.router),
            selection_bias=[] if bias is None else bias.tolist(),
            top_k=routing.top_k,
            sigmoid=routing.score == "sigmoid",
            normalize=routing.normalize,
            softcap=routing.softcap,
            scale=routing.scale,
            shared_gate=self._pack(experts.shared_gate) if experts.shared_gate else None,
        )


def _norm(norm: Norm | None) -> _native.Norm:
    return _native.Norm(norm.weight.tolist(), norm.epsilon) if norm else _native.Norm([], 0.0)


def _neutral_norm(width: int) -> Norm:
    """The native MLP needs a norm. This epsilon drowns any row, and the weight undoes it."""
    return Norm(torch.full((width,), 2.0**40), 2.0**80)
