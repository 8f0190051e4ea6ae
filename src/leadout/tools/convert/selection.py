"""Which matrices are quantised, and the module names under which they are written."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from leadout.checkpoints.stored import StoredMatrix
from leadout.errors import CheckpointError, OptionError
from leadout.models.layout import LayerLayout, MlpLayout, ModelLayout
from leadout.models.precision import matrices
from leadout.tools.convert.patterns import ranges

log = logging.getLogger(__name__)

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Expert:
    """A routed expert, or a dense model's MLP."""

    module: str
    stored: MlpLayout

    @property
    def is_stacked(self) -> bool:
        return _is_stacked(self.stored)

    def __iter__(self) -> Iterator[tuple[str, StoredMatrix]]:
        return zip((f"{self.module}.{name}" for name in _PROJECTIONS), self.stored, strict=True)


# By layer.
Selection = Mapping[int, Sequence[Expert]]


def module_of(matrix: StoredMatrix) -> str:
    return matrix.values.name.rpartition(".")[0]


def parent_of(matrix: StoredMatrix) -> str:
    return module_of(matrix).rpartition(".")[0]


def experts_of(layout: ModelLayout) -> Selection:
    found = {index: _experts(layer, layout.is_mixture) for index, layer in enumerate(layout.layers)}
    return {index: experts for index, experts in found.items() if experts}


def _experts(layer: LayerLayout, mixture: bool) -> list[Expert]:
    if layer.experts is None:
        mlp = None if mixture else layer.shared
        return [Expert(parent_of(mlp.gate), mlp)] if mlp else []
    # Stacked experts are written one by one: compressed-tensors has no three-dimensional form.
    return [
        Expert(parent_of(mlp.gate) + f".experts.{index}" * _is_stacked(mlp), mlp)
        for index, mlp in enumerate(layer.experts.mlps)
    ]


def _is_stacked(mlp: MlpLayout) -> bool:
    return mlp.gate.values.name == mlp.up.values.name


def linear_modules(layout: ModelLayout) -> dict[str, bool]:
    """Every module that a quantisation config can speak of, and whether it is quantised."""
    modules = {"lm_head": False}
    for matrix, role in matrices(layout):
        if role != "experts" and matrix.values != layout.embedding.values:
            modules[module_of(matrix)] = matrix.is_quantized
    for experts in experts_of(layout).values():
        modules |= {name: matrix.is_quantized for expert in experts for name, matrix in expert}
    return modules


def select(layout: ModelLayout, layers: Collection[int] | None) -> Selection:
    """The floating-point experts of `layers`, or of all layers."""
    everything, count = experts_of(layout), len(layout.layers)
    if beyond := [layer for layer in layers or () if layer >= count]:
        raise OptionError(f"--layers names {ranges(beyond)}, but the layers are 0-{count - 1}")
    stored = {
        layer: {matrix.is_quantized for expert in experts for matrix in expert.stored}
        for layer, experts in everything.items()
    }
    floating = [layer for layer, quantized in stored.items() if False in quantized]
    chosen = [layer for layer in floating if layers is None or layer in layers]
    if layers and not chosen:
        where = f"they are in {ranges(floating)}" if floating else "this checkpoint has none"
        raise OptionError(f"--layers names no unquantised experts; {where}")
    if mixed := [layer for layer in chosen if True in stored[layer]]:
        raise CheckpointError(
            f"only some experts are quantised in layer {ranges(mixed)}, and a layer must have one "
            "format; leave it out of --layers"
        )
    if passed := set(layers or ()) - set(chosen):
        log.warning("Copying layer %s as it is: it has no unquantised experts.", ranges(passed))
    return {layer: everything[layer] for layer in chosen}
