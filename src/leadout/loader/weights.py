"""What a model's weights take in memory, by kind and format, and the shapes of its layers."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from leadout.backends.memory import ExpertsShape, LayerShape, MemoryModel
from leadout.checkpoints.stored import StoredMatrix
from leadout.models.layout import DrafterLayout, LayerLayout, MlpLayout, ModelLayout
from leadout.models.precision import Conversion, MatrixKind, MatrixRole, matrices_by_kind

# Tensor parallelism divides these. Every rank that needs one of the others holds all of it.
_DIVIDED = ("experts", "attention", "mlps")


class Alike(NamedTuple):
    """Matrices of one use, shape and format. Laguna's 36,000 make a dozen such groups."""

    example: StoredMatrix
    role: MatrixRole
    kind: MatrixKind
    copies: int


class Weights(NamedTuple):
    kind: MatrixKind
    stored_as: str
    loaded_as: str
    stored_bytes: int
    loaded_bytes: int

    @property
    def converted(self) -> bool:
        return self.loaded_as != self.stored_as


def group_alike(layout: ModelLayout | DrafterLayout) -> list[Alike]:
    examples, copies = {}, Counter[object]()
    for matrix, role, kind in matrices_by_kind(layout):
        key = role, kind, matrix.shape, matrix.type_name, matrix.memory_bytes
        examples[key] = matrix, role, kind
        copies[key] += 1
    return [Alike(*example, copies[key]) for key, example in examples.items()]


def weigh(
    groups: Sequence[Alike], conversion: Conversion, backend: MemoryModel, ranks: int = 1
) -> Sequence[Weights]:
    """The first rank's share, largest first."""
    stored, loaded = Counter[tuple[MatrixKind, str, str]](), Counter[tuple[MatrixKind, str, str]]()
    heads = [group.example for group in groups if group.kind == "head"]
    for matrix, role, kind, copies in groups:
        if kind == "embedding" and any(conversion.ties(matrix, head) for head in heads):
            continue
        target = conversion.target(matrix, role)
        key = kind, matrix.type_name, target or matrix.type_name
        shares = ranks if kind in _DIVIDED else 1
        stored[key] += copies * matrix.nbytes // shares
        loaded[key] += copies * backend.matrix_bytes(matrix, target, shares) // shares
    return [Weights(*key, stored[key], size) for key, size in loaded.most_common()]


def expert_bytes(mlp: MlpLayout, conversion: Conversion, backend: MemoryModel) -> int:
    return sum(backend.matrix_bytes(each, conversion.target(each, "experts"), 1) for each in mlp)


def layer_shape(layer: LayerLayout, conversion: Conversion) -> LayerShape:
    def is_integer(matrix: StoredMatrix) -> bool:
        return (conversion.target(matrix, "experts") or matrix.precision) not in (None, "fp8")

    experts = None
    if layer.experts:
        mlp = layer.experts.mlps[0]
        # Gate and up share their inputs if they share a format.
        readers = (mlp.gate, mlp.down) if mlp.gate.memory_bytes == mlp.up.memory_bytes else mlp
        experts = ExpertsShape(
            count=len(layer.experts.mlps),
            top_k=layer.experts.routing.top_k,
            inner=mlp.gate.shape[0],
            inputs=[(matrix.shape[1], is_integer(matrix)) for matrix in readers],
        )
    shared_inner = layer.shared.gate.shape[0] if layer.shared else 0
    return LayerShape(mixer=layer.mixer.shape, shared_inner=shared_inner, experts=experts)
