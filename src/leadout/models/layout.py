"""A model as its headers describe it: every tensor located and checked, and none read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from leadout.backends.interface import AttentionSettings, Routing
from leadout.checkpoints.stored import StoredMatrix
from leadout.checkpoints.tensors import StoredTensor


@dataclass(frozen=True)
class NormLayout:
    weight: StoredTensor
    epsilon: float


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


@dataclass(frozen=True)
class LayerLayout:
    attention: AttentionLayout
    mlp_norm: NormLayout
    experts: ExpertsLayout | None
    # The MLP that every row takes: a shared expert, or a dense layer's.
    shared: MlpLayout | None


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
    def has_uneven_experts(self) -> bool:
        """Whether two experts of a layer store the same projection in different formats."""
        return any(
            len({matrix.type_name for matrix in projection}) > 1
            for layer in self.layers
            if layer.experts
            for projection in zip(*layer.experts.mlps, strict=True)
        )


@dataclass(frozen=True, kw_only=True)
class DrafterLayout:
    """A DFlash drafter. It borrows the target's embedding and head unless it has its own."""

    # Target layers, counted from 0, whose outputs make the context.
    taps: Sequence[int]
    tap_norms: Sequence[NormLayout | None]
    fuse: StoredMatrix
    context_norm: NormLayout
    # Whether the context also passes each layer's input norm.
    normalizes_context: bool
    layers: Sequence[LayerLayout]
    final_norm: NormLayout
    block_size: int
    mask_token: int
    embedding_scale: float
    logit_scale: float
    embedding: StoredMatrix | None
    head: StoredMatrix | None
    # For a reduced head: target token = column + offset.
    token_offsets: StoredTensor | None
