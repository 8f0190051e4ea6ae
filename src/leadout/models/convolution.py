"""DFlash2's convolutions, around either half of a layer."""

from torch import Tensor

from leadout.backends.interface import Activations, Block
from leadout.models.binding import Binder
from leadout.models.layout import ConvolutionLayout, NormLayout


def convolved(block: Block, norm: NormLayout, layout: ConvolutionLayout, binder: Binder) -> Block:
    """`block` has no norm of its own, since the first convolution comes after the norm."""
    normalize, copy = binder.norm(norm), binder.norm(None)
    project = binder.linear(layout.projection)
    inward, outward = binder.convolutions(layout.base)

    def run(hidden: Activations, spans: Tensor) -> Activations:
        normed = normalize(hidden)
        kernels = project(normed)
        inputs = inward(normed, kernels, spans)
        # A block adds its result to the rows that it is given, so those are taken off again.
        return outward(block(copy(inputs), spans), kernels, spans, less=inputs, onto=hidden)

    return run
