"""Binding weights for the Triton kernels."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.cuda.attention import Attention
from leadout.backends.cuda.converter import CudaConverter
from leadout.backends.cuda.convolution import Convolution
from leadout.backends.cuda.delta_net import DeltaNet
from leadout.backends.cuda.device import Device
from leadout.backends.cuda.feed_forward import FeedForward
from leadout.backends.cuda.graphs import GraphRecorder, Graphs
from leadout.backends.cuda.kernels.embedding import embed
from leadout.backends.cuda.memory import workspace_bytes
from leadout.backends.cuda.picking import draw_tokens, pick_tokens, rank_rows
from leadout.backends.cuda.products import Product, Projections, lane_run, multiply
from leadout.backends.cuda.residual import (
    PartialSums,
    TapBlock,
    advance,
    copy_rows,
    own_norm,
    run_blocks,
)
from leadout.backends.cuda.tiers import Home, HostTiers, Resident
from leadout.backends.cuda.weights import pack
from leadout.backends.device_memory import release_gpu_memory
from leadout.backends.interface import (
    AttentionBlock,
    AttentionSettings,
    AttentionWeights,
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
)
from leadout.backends.memory import RoundShape
from leadout.backends.offload import ExpertTiers, Offload
from leadout.backends.paging import PagedCache
from leadout.backends.tensors import TensorBackend
from leadout.quant.matrices import Matrix


class CudaBackend(TensorBackend):
    tap_dtype = torch.bfloat16  # a product would round its rows to this anyway

    def __init__(self, device: Device, *, enforce_eager: bool = False) -> None:
        self._device = device
        self._run = lane_run(device)
        self._graphs = device.is_gpu and not enforce_eager
        self._home: Home = Resident(device)
        self.device = device.place
        self.converter = CudaConverter(device)
        self.is_asynchronous = True
        self.arithmetic = f"cuda, {device.card!r}, Triton {triton.__version__}"
        self.description = (
            f"cuda back end, {device.card if device.is_gpu else device.card.name}, "
            f"Triton {triton.__version__}, {'with' if self._graphs else 'no'} CUDA graphs"
        )

    @property
    def experts_read(self) -> int:
        return self._device.experts_read

    def wait(self) -> None:
        self._device.wait()

    def bind_workspace(self, shape: RoundShape) -> None:
        self._device.set_aside(workspace_bytes(shape))

    def leave_thread(self) -> None:
        self._home = Resident(self._device)  # a slow tier owns the experts' memory
        release_gpu_memory()

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        packed, (outputs, inputs) = pack(table, self.device, self._run), table.shape

        def look_up(tokens: Tensor, scale: float) -> Tensor:
            out, grid = self._device.empty(len(tokens), inputs), (len(tokens), packed.steps)
            operands = tokens, packed.argument, inputs, float(scale), out, packed.constants
            self._device.launch(embed, grid, *operands)
            return out

        def project(rows: Tensor, scale: float = 1.0) -> Tensor:
            out = self._device.empty(len(rows), packed.width)
            source = rows.bfloat16().contiguous()
            multiply(self._device, [Product(source, packed, out, scale=float(scale))])
            return out[:, :outputs]

        return look_up, project

    def norm(self, norm: Norm | None) -> RowNorm:
        own = own_norm(self._device, norm)
        return lambda hidden, rows=None: copy_rows(self._device, hidden, rows, own)

    def linear(self, matrix: Matrix) -> Linear:
        """A matrix with few outputs would leave most of the card idle, so its sums are shared."""
        if (outputs := matrix.shape[0]) >= matrix.shape[1]:
            return self.tied(matrix)[1]
        device, multiplied = self._device, Projections.bind(self._device, [matrix], self._run)

        def project(rows: Tensor, scale: float = 1.0) -> Tensor:
            out = device.empty(len(rows), outputs).zero_()
            sums = PartialSums(multiplied(rows.bfloat16().contiguous()), scale=scale)
            advance(device, out, sums, None, None)
            return out

        return project

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> AttentionBlock:
        return Attention(self._device, self._run, weights, settings, cache, output_scale)

    def delta_net(
        self, weights: DeltaWeights, settings: DeltaSettings, cache: PagedCache, output_scale: float
    ) -> Block:
        return DeltaNet(self._device, self._run, weights, settings, cache, output_scale)

    def offload(self, offload: Offload, mlps: Iterable[Mlp]) -> ExpertTiers:
        self._home = tiers = HostTiers(self._device, offload)
        return tiers

    def feed_forward(
        self, norm: Norm | None, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        home = self._home if experts and experts.may_offload else Resident(self._device)
        return FeedForward(self._device, self._run, norm, experts, shared, output_scale, home)

    def convolution(self, base: Tensor, side: int) -> Convolution:
        return Convolution(self._device, base, side)

    def tap(self, norm: Norm | None, out: Tensor) -> Block:
        return TapBlock(self._device, norm, out)

    def chain(self, blocks: Sequence[Block]) -> Block:
        device, run = self._device, partial(run_blocks, self._device, list(blocks))
        device.release()  # what loading left behind
        return Graphs(device, run, GraphRecorder(device)) if self._graphs else run

    def pick(
        self,
        logits: Tensor,
        picks: Sequence[Pick],
        *,
        tokens: Tensor | None = None,
        confidence: bool = False,
    ) -> Sequence[Picked]:
        return pick_tokens(self._device, logits, picks, tokens, confidence)

    def draw(self, logits: Tensor, picks: Sequence[Pick]) -> tuple[Sequence[Picked], Tensor]:
        return draw_tokens(self._device, logits, picks)

    def rank(self, logits: Tensor, count: int) -> Callable[[], Ranking]:
        return rank_rows(self._device, logits, count)

    def fetch(self, rows: Tensor) -> Callable[[], NDArray[np.float32]]:
        words = self._device.download(rows.contiguous().view(torch.int32))
        return lambda: words().view(np.float32)
