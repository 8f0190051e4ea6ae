"""A model as its headers describe it: every tensor located and checked, and none read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from leadout.backends.interface import DELTA_TAPS, AttentionSettings, DeltaSettings, Norm, Routing
from leadout.backends.memory import MemoryModel, MixerShape
from leadout.backends.paging import FULL, PAGE_TOKENS, STATE, CacheGroup
from leadout.checkpoints.stored import StoredMatrix, read_vector
from leadout.checkpoints.tensors import StoredTensor


@dataclass(frozen=True)
class NormLayout:
    weight: StoredTensor
    epsilon: float
    # Added to the stored weight.
    offset: float = 0.0

    def read(self, read_weight: Callable[[StoredTensor], Tensor] = read_vector) -> Norm:
        weight = read_weight(self.weight)
        return Norm(weight + self.offset if self.offset else weight, self.epsilon)


class MixerLayout(Protocol):
    """The half of a layer that looks at earlier rows, as the plan and the cache know it."""

    @property
    def cache_group(self) -> CacheGroup: ...

    @property
    def head_dim(self) -> int: ...

    @property
    def cached_heads(self) -> int:
        """Ranks share these out, each with its part of the cache."""

    @property
    def shape(self) -> MixerShape: ...

    @property
    def projections(self) -> Sequence[StoredMatrix]:
        """They are converted with the other dense weights."""

    @property
    def sensitive(self) -> Sequence[StoredMatrix]:
        """Those of the projections whose rounding costs the most accuracy for the bytes saved."""

    @property
    def gates(self) -> Sequence[StoredMatrix]:
        """They are small, and kept as they are stored."""

    def head_page_bytes(self, sizes: MemoryModel, cache_dtype: torch.dtype) -> int: ...

    def head_slot_bytes(self, draft_rows: int) -> int:
        """What each running request has besides its pages."""


@dataclass(frozen=True, kw_only=True)
class AttentionLayout:
    settings: AttentionSettings
    input_norm: NormLayout
    query: StoredMatrix
    key: StoredMatrix
    value: StoredMatrix
    output: StoredMatrix
    query_norm: NormLayout | None
    key_norm: NormLayout | None
    gate: StoredMatrix | None
    # The FP8 cache's scales for keys and for values.
    cache_scales: tuple[StoredTensor, StoredTensor] | None
    # Whether each head of `query` is followed by its gates, one for each channel.
    query_holds_gates: bool = False

    @property
    def cache_group(self) -> CacheGroup:
        return CacheGroup("window", self.settings.window) if self.settings.window else FULL

    @property
    def head_dim(self) -> int:
        return self.settings.head_dim

    @property
    def cached_heads(self) -> int:
        return self.key.shape[0] // self.head_dim

    @property
    def shape(self) -> MixerShape:
        queries = self.output.shape[1]
        gates = self.gate.shape[0] if self.gate else self.query.shape[0] - queries
        return MixerShape(queries, self.key.shape[0], gates)

    @property
    def projections(self) -> Sequence[StoredMatrix]:
        return self.query, self.key, self.value, self.output

    @property
    def sensitive(self) -> Sequence[StoredMatrix]:
        return self.key, self.value

    @property
    def gates(self) -> Sequence[StoredMatrix]:
        return [self.gate] if self.gate else []

    def head_page_bytes(self, sizes: MemoryModel, cache_dtype: torch.dtype) -> int:
        return PAGE_TOKENS * sizes.token_bytes(cache_dtype, self.head_dim)

    def head_slot_bytes(self, draft_rows: int) -> int:
        return 0


@dataclass(frozen=True, kw_only=True)
class DeltaLayout:
    """Its fields are those of `DeltaWeights`. A cached head is a key head with its value heads."""

    settings: DeltaSettings
    input_norm: NormLayout
    convolved: StoredMatrix
    gate: StoredMatrix
    decay: StoredMatrix
    strength: StoredMatrix
    output: StoredMatrix
    convolution: StoredTensor  # [channels, DELTA_TAPS], perhaps with a further dimension of 1
    rates: StoredTensor
    # Whether each rate is stored as the logarithm of its size.
    has_log_rates: bool
    decay_bias: StoredTensor
    output_norm: NormLayout

    @property
    def cache_group(self) -> CacheGroup:
        return STATE

    @property
    def head_dim(self) -> int:
        return self.settings.head_dim

    @property
    def cached_heads(self) -> int:
        return self.settings.key_heads

    @property
    def shape(self) -> MixerShape:
        return MixerShape(0, 0, self.gate.shape[0], self.convolved.shape[0])

    @property
    def projections(self) -> Sequence[StoredMatrix]:
        return self.convolved, self.gate, self.output

    @property
    def sensitive(self) -> Sequence[StoredMatrix]:
        return ()

    @property
    def gates(self) -> Sequence[StoredMatrix]:
        return self.decay, self.strength

    def head_page_bytes(self, sizes: MemoryModel, cache_dtype: torch.dtype) -> int:
        return self.head_slot_bytes(0)

    def head_slot_bytes(self, draft_rows: int) -> int:
        group, dim = self.settings.value_heads // self.cached_heads, self.head_dim
        row = (2 + group) * dim + 2 * group
        return 4 * (group * dim**2 + (DELTA_TAPS - 1 + draft_rows) * row)


@dataclass(frozen=True, slots=True)
class MlpLayout:
    gate: StoredMatrix
    up: StoredMatrix
    down: StoredMatrix

    def __iter__(self) -> Iterator[StoredMatrix]:
        return iter((self.gate, self.up, self.down))


@dataclass(frozen=True)
class ExpertsLayout:
    routing: Routing
    router: StoredMatrix
    mlps: Sequence[MlpLayout]
    selection_bias: StoredTensor | None = None
    shared_gate: StoredMatrix | None = None


@dataclass(frozen=True)
class LayerLayout:
    mixer: MixerLayout
    mlp_norm: NormLayout
    experts: ExpertsLayout | None
    # The MLP that every row takes: a shared expert, or a dense layer's.
    shared: MlpLayout | None

    @property
    def attention(self) -> AttentionLayout:
        """For drafters, and for tools that work on no other kind of mixer."""
        assert isinstance(self.mixer, AttentionLayout)
        return self.mixer


@dataclass(frozen=True, kw_only=True)
class ModelLayout:
    model_type: str
    max_positions: int
    embedding: StoredMatrix
    layers: Sequence[LayerLayout]
    final_norm: NormLayout
    head: StoredMatrix
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    # The drafter that the checkpoint itself holds.
    mtp: "MtpLayout | None" = None

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @property
    def is_mixture(self) -> bool:
        return any(layer.experts for layer in self.layers)

    @property
    def is_recurrent(self) -> bool:
        return any(layer.mixer.cache_group == STATE for layer in self.layers)

    @property
    def has_cache_scales(self) -> bool:
        mixers = (layer.mixer for layer in self.layers)
        return any(isinstance(each, AttentionLayout) and each.cache_scales for each in mixers)

    @property
    def has_uneven_experts(self) -> bool:
        """Whether two experts of a layer store the same projection in different formats."""
        return any(
            len({matrix.type_name for matrix in projection}) > 1
            for layer in self.layers
            if layer.experts
            for projection in zip(*layer.experts.mlps, strict=True)
        )


@dataclass(frozen=True)
class ConvolutionLayout:
    """DFlash2's pair around half a layer: one after its norm, and one on its result."""

    base: StoredTensor  # [2, taps, hidden]
    # From the normed row to its own part of both kernels.
    projection: StoredMatrix


@dataclass(frozen=True, kw_only=True)
class SelectorLayout:
    """DFlash2's. Token b after a scores the sum of predecessors[a] * projection * successors[b]."""

    # How many of a row's likeliest tokens it chooses among.
    candidates: int
    projection: StoredMatrix
    predecessors: StoredMatrix
    successors: StoredMatrix


@dataclass(frozen=True, kw_only=True)
class DrafterLayout:
    """A model drafter, as the plan knows it. Its layers' mixers name its cache groups.

    It borrows the target's embedding and head unless it has its own.
    """

    # Target layers, counted from 0, whose outputs it reads, and the matrix that joins them.
    taps: Sequence[int]
    tap_norms: Sequence[NormLayout | None]
    fuse: StoredMatrix
    layers: Sequence[LayerLayout]
    final_norm: NormLayout
    # The most positions that a draft takes, with the token that it follows.
    block_size: int
    embedding: StoredMatrix | None
    head: StoredMatrix | None
    # For a reduced head: target token = column + offset. Without offsets, it has the first tokens.
    token_offsets: StoredTensor | None

    def has_reduced_head(self, vocab_size: int) -> bool:
        return self.head is not None and self.head.shape[0] < vocab_size

    @property
    def tap_width(self) -> int:
        return self.fuse.shape[1] // len(self.taps)

    @property
    def kept_width(self) -> int:
        """Of all that it keeps of a row of the target's pass."""
        return self.fuse.shape[1]

    @property
    def lookahead(self) -> int:
        """On how many tokens after a position its cache there depends."""
        return 0

    @property
    def other_matrices(self) -> Sequence[StoredMatrix]:
        """Those of its own kind, which are converted with the other dense weights."""
        return ()

    @property
    def host_bytes(self) -> int:
        """What it keeps in the host's memory, on any back end."""
        return 0


@dataclass(frozen=True, kw_only=True)
class DFlashLayout(DrafterLayout):
    context_norm: NormLayout
    # Whether the context also passes each layer's input norm.
    normalizes_context: bool
    mask_token: int
    embedding_scale: float
    logit_scale: float
    # DFlash2 has both: each layer's convolutions for its attention and its MLP, and a selector.
    convolutions: Sequence[tuple[ConvolutionLayout, ConvolutionLayout]] = ()
    selector: SelectorLayout | None = None

    @property
    def other_matrices(self) -> Sequence[StoredMatrix]:
        own = [each.projection for pair in self.convolutions for each in pair]
        return [*own, self.selector.projection] if self.selector else own

    @property
    def host_bytes(self) -> int:
        """Two codebooks in BF16."""
        return 2 * 2 * math.prod(self.selector.successors.shape) if self.selector else 0


@dataclass(frozen=True, kw_only=True)
class MtpLayout(DrafterLayout):
    """`fuse` takes the next token's embedding beside the target's final row, each normalised."""

    embedding_norm: NormLayout
    hidden_norm: NormLayout

    @property
    def tap_width(self) -> int:
        return self.fuse.shape[0]

    @property
    def kept_width(self) -> int:
        return self.tap_width + self.fuse.shape[1]

    @property
    def lookahead(self) -> int:
        return 1
