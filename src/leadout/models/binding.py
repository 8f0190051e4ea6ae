"""Reading weights module by module, converting them, and handing them to a back end.

Searching every floating-point matrix for a value that is not finite would slow the load. Only those
are searched whose fault might not reach the logits: routers, gates, and those that fill the cache.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from leadout.backends.interface import (
    DELTA_TAPS,
    AttentionBlock,
    AttentionWeights,
    Backend,
    Block,
    Convolution,
    DeltaWeights,
    Embedding,
    Experts,
    Linear,
    Mlp,
    Norm,
    RowNorm,
    Taps,
)
from leadout.backends.offload import ExpertTiers, Offload, Offloading
from leadout.backends.paging import CacheGroup, PagedCache
from leadout.checkpoints.read_ahead import read_ahead
from leadout.checkpoints.stored import StoredMatrix, read_scale, read_vector
from leadout.checkpoints.tensors import Reading, StoredTensor
from leadout.errors import CheckpointError
from leadout.models.cache_scales import bounding_scales
from leadout.models.layout import (
    AttentionLayout,
    DeltaLayout,
    LayerLayout,
    MixerLayout,
    MlpLayout,
    ModelLayout,
    NormLayout,
)
from leadout.models.precision import Conversion, MatrixRole, projection_role
from leadout.models.shard import Shard
from leadout.quant.matrices import BlockMatrix, FloatMatrix, Matrix
from leadout.quant.quantize import nvfp4_global_scale


@dataclass(frozen=True, kw_only=True)
class Binder:
    backend: Backend
    # A drafter's layers join the target's groups.
    caches: Mapping[CacheGroup, PagedCache]
    conversion: Conversion = field(default_factory=Conversion)
    shard: Shard = field(default_factory=Shard)
    # Whether NVFP4 matrices that have an input scale get 4-bit inputs.
    w4a4: bool = False
    # Whether to clear what has been read from the page cache.
    evict: bool = False
    on_read: Callable[[int], None] = lambda _: None
    # Hears of each mixer as its back end made it, with its group.
    on_mixer: Callable[[CacheGroup, Block], None] = lambda *_: None

    def embedding(self, stored: StoredMatrix) -> Embedding:
        return self.backend.embedding(self._read("kept", stored))

    def ends(
        self, layout: ModelLayout, *, looks_up_head: bool = False
    ) -> tuple[Embedding, Linear, Embedding | None]:
        """The embedding, the head, and if asked a way to look up rows of the head."""
        if not self.conversion.ties(layout.embedding, layout.head):
            embed = self.embedding(layout.embedding)
            if not looks_up_head:
                return embed, self.linear(layout.head), None
            look_up, head = self.backend.tied(self._read("dense", layout.head))
            return embed, head, look_up
        table = self._read("kept", layout.embedding)
        self.on_read(layout.head.nbytes)
        embed, head = self.backend.tied(table)
        return embed, head, embed if looks_up_head else None

    def norm(self, layout: NormLayout | None) -> RowNorm:
        return self.backend.norm(self._norm(layout) if layout else None)

    def linear(self, stored: StoredMatrix, *, fills_cache: bool = False) -> Linear:
        matrix = self._read("dense", stored)
        return self.backend.linear(self._finite(matrix, stored) if fills_cache else matrix)

    def convolutions(self, base: StoredTensor) -> tuple[Convolution, Convolution]:
        """For a block's input, and for its result."""
        values = self._vector(base)
        return self.backend.convolution(values, 0), self.backend.convolution(values, 1)

    def taps(self, layouts: Sequence[NormLayout | None], max_rows: int, width: int) -> Taps:
        norms = [self._norm(layout) if layout else None for layout in layouts]
        return self.backend.taps(norms, max_rows, width)

    def mixer(self, layout: MixerLayout, output_scale: float) -> Block:
        match layout:
            case AttentionLayout():
                return self.shard.summed(self.attention(layout, output_scale))
            case DeltaLayout():
                return self.shard.summed(self._delta_net(layout, output_scale))
        raise AssertionError(f"{type(layout).__name__} has no block")

    def attention(
        self,
        layout: AttentionLayout,
        output_scale: float,
        context_gain: Tensor | None = None,
        *,
        normed: bool = True,
    ) -> AttentionBlock:
        stored = layout.query, layout.key, layout.value
        roles = [projection_role(layout, matrix) for matrix in stored]
        query, key, value = self._convert(roles, stored, self._fetch(stored))
        gate = self._read_finite(layout.gate) if layout.gate else None
        if layout.query_holds_gates:
            halves = torch.arange(query.shape[0]).view(-1, 2, layout.head_dim).unbind(1)
            query, gate = (query.part(rows.flatten(), slice(None)) for rows in halves)
        weights = AttentionWeights(
            input_norm=self._norm(layout.input_norm) if normed else None,
            query=query,
            key=self._finite(key, layout.key),
            value=self._finite(value, layout.value),
            output=self._read("dense", layout.output),
            query_norm=self._norm(layout.query_norm) if layout.query_norm else None,
            key_norm=self._norm(layout.key_norm) if layout.key_norm else None,
            gate=gate,
        )
        cache = self.caches[layout.cache_group]
        if cache.dtype == torch.float8_e4m3fn:
            if layout.cache_scales:
                key_scale, value_scale = map(read_scale, layout.cache_scales)
            else:
                key_scale, value_scale = bounding_scales(weights, layout.settings, context_gain)
            cache = replace(cache, key_scale=key_scale, value_scale=value_scale)
        weights = self.shard.of_attention(weights, layout.settings.head_dim)
        block = self.backend.attention(weights, layout.settings, cache, output_scale)
        self.on_mixer(layout.cache_group, block)
        return block

    def offload(self, layout: ModelLayout, offload: Offload) -> ExpertTiers:
        routed = [layer.experts.mlps for layer in layout.layers if layer.experts]
        mlps = (mlp for layouts in routed for mlp in self._mlps("experts", layouts))
        return cast(Offloading, self.backend).offload(offload, mlps)

    def expert_reader(self, layout: ModelLayout) -> Callable[[Backend, int], Mlp]:
        """For `ExpertSource.read`. It holds neither this back end nor its caches."""
        routed = [mlp for layer in layout.layers if layer.experts for mlp in layer.experts.mlps]
        binder = partial(Binder, caches={}, conversion=self.conversion, evict=self.evict)
        return lambda backend, at: next(binder(backend=backend)._mlps("experts", [routed[at]]))

    def feed_forward(
        self,
        layer: LayerLayout,
        shared_role: MatrixRole,
        output_scale: float,
        *,
        normed: bool = True,
        may_offload: bool = True,
    ) -> Block:
        experts = None
        if stored := layer.experts:
            experts = Experts(
                stored.routing,
                self._read_finite(stored.router),
                read_vector(stored.selection_bias) if stored.selection_bias else None,
                self._mlps("experts", stored.mlps),
                self._read_finite(stored.shared_gate) if stored.shared_gate else None,
                may_offload,
            )
        [shared] = self._mlps(shared_role, [layer.shared]) if layer.shared else [None]
        norm = self._norm(layer.mlp_norm) if normed else None
        return self.shard.summed(self.backend.feed_forward(norm, experts, shared, output_scale))

    def chain(self, blocks: Sequence[Block]) -> Block:
        return self.shard.leading(self.backend.chain(blocks))

    def _delta_net(self, layout: DeltaLayout, output_scale: float) -> Block:
        rates = self._vector(layout.rates)
        weights = DeltaWeights(
            input_norm=self._norm(layout.input_norm),
            convolved=self._read("dense", layout.convolved),
            gate=self._read("dense", layout.gate),
            decay=self._read_finite(layout.decay),
            strength=self._read_finite(layout.strength),
            output=self._read("dense", layout.output),
            convolution=self._vector(layout.convolution).view(-1, DELTA_TAPS).T.contiguous(),
            rates=-rates.exp() if layout.has_log_rates else rates,
            decay_bias=self._vector(layout.decay_bias),
            output_norm=self._norm(layout.output_norm),
        )
        own = self.shard.of_delta_net(weights, layout.settings)
        block = self.backend.delta_net(*own, self.caches[layout.cache_group], output_scale)
        self.on_mixer(layout.cache_group, block)
        return block

    def _mlps(self, role: MatrixRole, layouts: Sequence[MlpLayout]) -> Iterator[Mlp]:
        fetched = self._fetch([matrix for layout in layouts for matrix in layout])
        for layout in layouts:
            gate, up = self._convert([role, role], [layout.gate, layout.up], fetched)
            [down] = self._convert([role], [layout.down], fetched)
            yield self.shard.of_mlp(Mlp(gate, up, down))

    def _read(self, role: MatrixRole, stored: StoredMatrix) -> Matrix:
        return self._convert([role], [stored], self._fetch([stored]))[0]

    def _read_finite(self, stored: StoredMatrix) -> Matrix:
        return self._finite(self._read("kept", stored), stored)

    def _finite(self, matrix: Matrix, stored: StoredMatrix) -> Matrix:
        """Any other kind was checked as it was read or converted. Meta tensors hold no values."""
        if isinstance(matrix, FloatMatrix) and not matrix.values.is_meta:
            self._peak(matrix, stored)
        return matrix

    def _fetch(self, stored: Sequence[StoredMatrix]) -> Iterator[Matrix]:
        """Each as it is stored, where the back end converts it."""
        if not (upload := self.backend.converter.uploader):
            return (matrix.read(Reading(evict=self.evict)) for matrix in stored)
        return map(upload, read_ahead(stored, Reading(evict=self.evict, buffer=upload.buffer)))

    def _convert(
        self, roles: Sequence[MatrixRole], stored: Sequence[StoredMatrix], fetched: Iterator[Matrix]
    ) -> list[Matrix]:
        """Matrices that are converted together share their NVFP4 global scale, as in exporters."""
        matrices = list(itertools.islice(fetched, len(stored)))
        targets = list(map(self.conversion.target, stored, roles))
        pending = {
            index: matrix
            for index, matrix in enumerate(matrices)
            if isinstance(matrix, FloatMatrix) and targets[index]
        }
        peak = max((self._peak(matrix, stored[i]) for i, matrix in pending.items()), default=0)
        for index, matrix in pending.items():
            match targets[index]:
                case "8bit":
                    matrices[index] = self.backend.converter.to_int8(matrix)
                case "nvfp4":
                    global_scale = nvfp4_global_scale(peak, matrix.values.dtype)
                    matrices[index] = self.backend.converter.to_nvfp4(matrix, global_scale)
                case str(kind):
                    matrices[index] = self.backend.converter.to_ggml(matrix, kind)
        for index, read in enumerate(matrices if self.w4a4 else ()):
            if isinstance(read, BlockMatrix):
                matrices[index] = replace(read, input_scale=stored[index].read_input_scale())
        self.on_read(sum(matrix.nbytes for matrix in stored))
        return matrices

    def _peak(self, matrix: FloatMatrix, stored: StoredMatrix) -> float:
        peak = self.backend.converter.peak_magnitude(matrix)
        if not math.isfinite(peak):
            raise CheckpointError(
                f"{stored.values.name} in {stored.values.path} holds a weight that is not finite; "
                "download or export the checkpoint again"
            )
        return peak

    def _norm(self, layout: NormLayout) -> Norm:
        return layout.read(self._vector)

    def _vector(self, stored: StoredTensor) -> Tensor:
        return read_vector(stored)
