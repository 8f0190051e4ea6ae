"""Which matrices are converted at load, and what they then weigh."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from leadout.checkpoints.catalog import StoredMatrix
from leadout.checkpoints.formats import INT8_BLOCK, Precision
from leadout.models.layout import DrafterLayout, LayerLayout, ModelLayout

# "experts" are the routed experts, or a dense model's MLPs. "dense" is attention, the other MLPs
# and the head. Routers, attention gates and embeddings are "kept".
Role = Literal["experts", "dense", "kept"]

_BYTES_PER_WEIGHT = {"nvfp4": 1 / 2 + 1 / 16, "8bit": 1 + 2 / 32}


@dataclass(frozen=True)
class Conversion:
    """`None` leaves a role as stored."""

    experts: Precision | None = None
    dense: Precision | None = None

    @classmethod
    def choose(
        cls,
        layout: ModelLayout,
        quantization: Precision | None,
        dense_precision: Precision | Literal["auto", "checkpoint"],
    ) -> "Conversion":
        if dense_precision != "auto":
            return cls(quantization, None if dense_precision == "checkpoint" else dense_precision)
        stored = any(matrix.is_nvfp4 and role == "experts" for matrix, role in matrices(layout))
        return cls(quantization, "8bit" if quantization == "nvfp4" or stored else None)

    def target(self, matrix: StoredMatrix, role: Role) -> Precision | None:
        """What this matrix becomes. Quantised ones are never quantised again."""
        if role == "kept" or matrix.is_nvfp4 or matrix.shape[1] % INT8_BLOCK:
            return None
        return self.experts if role == "experts" else self.dense

    def loaded_bytes(self, matrix: StoredMatrix, role: Role) -> int:
        if precision := self.target(matrix, role):
            return int(matrix.shape[0] * matrix.shape[1] * _BYTES_PER_WEIGHT[precision])
        return matrix.nbytes


def shared_role(layout: ModelLayout | DrafterLayout) -> Role:
    """The role of the MLPs that every row takes."""
    return "experts" if isinstance(layout, ModelLayout) and not layout.is_mixture else "dense"


def matrices(layout: ModelLayout | DrafterLayout) -> Iterator[tuple[StoredMatrix, Role]]:
    if layout.embedding:
        yield layout.embedding, "kept"
    if layout.head:
        yield layout.head, "dense"
    if isinstance(layout, DrafterLayout):
        yield layout.fuse, "dense"
    yield from _layer_matrices(layout.layers, shared_role(layout))


def _layer_matrices(
    layers: Sequence[LayerLayout], shared: Role
) -> Iterator[tuple[StoredMatrix, Role]]:
    for layer in layers:
        attention = layer.attention
        for matrix in (attention.query, attention.key, attention.value, attention.output):
            yield matrix, "dense"
        if attention.gate:
            yield attention.gate, "kept"
        for matrix in layer.shared or ():
            yield matrix, shared
        if layer.experts:
            yield layer.experts.router, "kept"
            yield from ((matrix, "experts") for mlp in layer.experts.mlps for matrix in mlp)
