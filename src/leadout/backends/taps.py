"""Taps for back ends whose blocks never overwrite their rows, so that nothing needs copying."""

from collections.abc import Callable, Sequence

from torch import Tensor

from leadout.backends.interface import Activations, Block, Taps


def keeping_taps(
    norms: Sequence[Callable[[Activations], Activations]],
    join: Callable[[list[Activations]], Activations],
) -> Taps:
    latest: list[Activations] = [None] * len(norms)

    def tap(index: int) -> Block:
        def keep(hidden: Activations, spans: Tensor) -> Activations:
            latest[index] = norms[index](hidden)
            return hidden

        return keep

    return Taps([tap(index) for index in range(len(norms))], lambda rows: join(latest))
