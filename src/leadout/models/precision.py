"""Which matrices are converted at load, and what they then weigh."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from leadout.checkpoints.stored import StoredMatrix
from leadout.config.engine import DensePrecision, DenseQuantization, ExpertPrecision, Quantization
from leadout.models.layout import DrafterLayout, MixerLayout, ModelLayout
from leadout.quant.formats import INT8_BLOCK, KEPT_FORMATS

# "experts" are the routed experts, or a dense model's MLPs. "dense" is attention, the other MLPs
# and the head, of which "sensitive" ones skip 5 and 6 bits. Routers, attention gates and embeddings
# are "kept".
MatrixRole = Literal["experts", "dense", "sensitive", "kept"]
# What a matrix is for, as a memory plan shows it.
MatrixKind = Literal["experts", "attention", "mlps", "routers", "embedding", "head"]

_GGML_TYPES = {"6bit": KEPT_FORMATS["q6_k"], "5bit": KEPT_FORMATS["q5_0"]}


@dataclass(frozen=True)
class Conversion:
    """`None` leaves a role as stored."""

    experts: Quantization | None = None
    dense: DenseQuantization | None = None

    @classmethod
    def choose(
        cls,
        layout: ModelLayout,
        expert_precision: ExpertPrecision | None,
        dense_precision: DensePrecision,
    ) -> "Conversion":
        quantization = None if expert_precision == "checkpoint" else expert_precision
        if dense_precision != "auto":
            return cls(quantization, None if dense_precision == "checkpoint" else dense_precision)
        if layout.is_mixture:
            mlps = [layer.experts.mlps[0] for layer in layout.layers if layer.experts]
        else:
            mlps = [layer.shared for layer in layout.layers if layer.shared]
        low_bit = quantization == "nvfp4" or any(mlp.up.is_low_bit for mlp in mlps)
        return cls(quantization, "8bit" if low_bit else None)

    def target(self, matrix: StoredMatrix, role: MatrixRole) -> str | None:
        """What this matrix becomes, as a key of `FORMATS`. None is ever quantised twice."""
        if role == "kept" or matrix.is_quantized or matrix.shape[1] % INT8_BLOCK:
            return None
        precision = self.experts if role == "experts" else self.dense
        if not (format := _GGML_TYPES.get(precision or "")):
            return precision
        is_cut = matrix.shape[1] % format.stored_weights
        return "8bit" if is_cut or role == "sensitive" else format.name

    def ties(self, embedding: StoredMatrix, head: StoredMatrix) -> bool:
        """Whether one copy in memory serves as both."""
        return embedding == head and not self.target(head, "dense")


def shared_role(layout: ModelLayout | DrafterLayout) -> MatrixRole:
    """The role of the MLPs that every row takes."""
    return "experts" if isinstance(layout, ModelLayout) and not layout.is_mixture else "dense"


def projection_role(mixer: MixerLayout, matrix: StoredMatrix) -> MatrixRole:
    return "sensitive" if matrix in mixer.sensitive else "dense"


def matrices(layout: ModelLayout | DrafterLayout) -> Iterator[tuple[StoredMatrix, MatrixRole]]:
    return ((matrix, role) for matrix, role, _ in matrices_by_kind(layout))


def matrices_by_kind(
    layout: ModelLayout | DrafterLayout,
) -> Iterator[tuple[StoredMatrix, MatrixRole, MatrixKind]]:
    if layout.embedding:
        yield layout.embedding, "kept", "embedding"
    if layout.head:
        yield layout.head, "dense", "head"
    if isinstance(layout, DrafterLayout):
        yield from ((matrix, "dense", "mlps") for matrix in (layout.fuse, *layout.other_matrices))
    shared = shared_role(layout)
    for layer in layout.layers:
        for matrix in layer.mixer.projections:
            yield matrix, projection_role(layer.mixer, matrix), "attention"
        yield from ((matrix, "kept", "attention") for matrix in layer.mixer.gates)
        for matrix in layer.shared or ():
            yield matrix, shared, "mlps"
        if layer.experts:
            for matrix in filter(None, (layer.experts.router, layer.experts.shared_gate)):
                yield matrix, "kept", "routers"
            for mlp in layer.experts.mlps:
                yield from ((matrix, "experts", "experts") for matrix in mlp)
