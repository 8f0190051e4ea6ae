"""What a model's weights take in memory, by kind and format."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from leadout.checkpoints.catalog import StoredMatrix
from leadout.models.layout import DrafterLayout, ModelLayout
from leadout.models.precision import Conversion, Kind, Role, matrices_by_kind

# Tensor parallelism divides these. Every rank that needs one of the others holds all of it.
_DIVIDED = ("experts", "attention", "mlps")
# The cuda back end pads both dimensions to a multiple of this.
_K_QUANT_BLOCK = 256
_GPU_TILE = 128


class Alike(NamedTuple):
    """Matrices of one use, shape and format. Laguna's 36,000 make a dozen such groups."""

    example: StoredMatrix
    role: Role
    kind: Kind
    copies: int


class Weights(NamedTuple):
    kind: Kind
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
    groups: Iterable[Alike], conversion: Conversion, ranks: int = 1, *, on_gpu: bool = False
) -> Sequence[Weights]:
    """The first rank's share, largest first."""
    stored, loaded = Counter[tuple[Kind, str, str]](), Counter[tuple[Kind, str, str]]()
    for matrix, role, kind, copies in groups:
        key = kind, matrix.type_name, conversion.target(matrix, role) or matrix.type_name
        shares = ranks if kind in _DIVIDED else 1
        stored[key] += copies * matrix.nbytes // shares
        size = conversion.loaded_bytes(matrix, role)
        if on_gpu:
            size = _gpu_bytes(matrix, size if conversion.target(matrix, role) else None)
        elif (
            shares > 1
            and matrix.shape[1] // shares % _K_QUANT_BLOCK
            and not conversion.target(matrix, role)
        ):
            size = matrix.widened_bytes  # a cut through its blocks widens a K-quant
        loaded[key] += copies * size // shares
    return [Weights(*key, stored[key], size) for key, size in loaded.most_common()]


def _gpu_bytes(matrix: StoredMatrix, converted_bytes: int | None) -> int:
    outputs, inputs = matrix.shape
    unpadded = converted_bytes or matrix.widened_bytes
    padded = math.prod(-(-size // _GPU_TILE) * _GPU_TILE for size in matrix.shape)
    return unpadded * padded // (outputs * inputs)
