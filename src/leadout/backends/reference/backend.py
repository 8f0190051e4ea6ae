"""Binding weights for the reference back end. Quantised ones stay packed."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability

from leadout.backends.converter import Converter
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
from leadout.backends.paging import PagedCache
from leadout.backends.reference import ops
from leadout.backends.reference.blocks import Attention, FeedForward
from leadout.backends.reference.delta_net import DeltaNet
from leadout.backends.reference.sampling import pick_token, rank_tokens
from leadout.backends.tensors import TensorBackend
from leadout.quant.matrices import Matrix

Weights = TypeVar("Weights", AttentionWeights, DeltaWeights, Experts, Mlp, Norm)


class ReferenceBackend(TensorBackend):
    converter = Converter()
    experts_read = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.description = f"reference back end, PyTorch on {device}"
        on_gpu = device.type == "cuda"
        hardware = torch.cuda.get_device_name(device) if on_gpu else get_cpu_capability()
        self.arithmetic = f"reference, {hardware}"
        self.is_asynchronous = False  # each block reads its spans or its routing

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        own = table.copy_to(self.device)
        return (
            lambda tokens, scale: own.part(tokens, slice(None)).dequantize() * scale,
            lambda rows, scale=1.0: ops.project(rows, own) * scale,
        )

    def norm(self, norm: Norm | None) -> RowNorm:
        own = self._own(norm) if norm else None

        def normalize(hidden: Tensor, rows: Tensor | None = None) -> Tensor:
            return ops.normalize(hidden.clone() if rows is None else hidden[rows], own)

        return normalize

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> AttentionBlock:
        return Attention(self._own(weights), settings, cache, output_scale)

    def delta_net(
        self, weights: DeltaWeights, settings: DeltaSettings, cache: PagedCache, output_scale: float
    ) -> Block:
        return DeltaNet(self._own(weights), settings, cache, output_scale)

    def feed_forward(
        self, norm: Norm | None, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        if experts:
            experts = replace(self._own(experts), mlps=[self._own(mlp) for mlp in experts.mlps])
        shared = self._own(shared) if shared else None
        norm = self._own(norm) if norm else None
        return FeedForward(norm, experts, shared, output_scale, self._count_experts)

    def convolution(self, base: Tensor, side: int) -> Convolution:
        return partial(ops.convolve, base.to(self.device), side)

    def tap(self, norm: Norm | None, out: Tensor) -> Block:
        normalize = self.norm(norm)

        def copy(hidden: Tensor, spans: Tensor) -> Tensor:
            out[: len(hidden)] = normalize(hidden)
            return hidden

        return copy

    def pick(
        self,
        logits: Tensor,
        picks: Sequence[Pick],
        *,
        tokens: Tensor | None = None,
        confidence: bool = False,
    ) -> Sequence[Picked]:
        if tokens is None:
            tokens = torch.arange(logits.shape[1], device=self.device)
        return [
            finish_pick(logits, pick, *pick_token(logits[pick.row], pick, tokens), rank_tokens)
            for pick in picks
        ]

    def rank(self, logits: Tensor, count: int) -> Callable[[], Ranking]:
        values, columns = logits.topk(count)
        parts = columns.int(), values, logits.logsumexp(1)
        return lambda: Ranking(*(part.cpu().numpy() for part in parts))

    def _count_experts(self, count: int) -> None:
        self.experts_read += count

    def _own(self, weights: Weights) -> Weights:
        """A copy on this device. Copies keep the link to a tensor that is being trained."""
        copies: dict[str, Any] = {}
        for field in fields(weights):
            value = getattr(weights, field.name)
            if isinstance(value, Norm):
                copies[field.name] = self._own(value)
            elif isinstance(value, Matrix):
                copies[field.name] = value.copy_to(self.device)
            elif isinstance(value, Tensor):
                copies[field.name] = value.to(self.device, copy=True)
        return replace(weights, **copies)
