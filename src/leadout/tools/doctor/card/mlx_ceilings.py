"""The bandwidth and the matrix rate of MLX's device."""

import timeit
from collections.abc import Callable
from statistics import median

import mlx.core as mx

from leadout.tools.doctor.card.timing import Ceilings


def measure_mlx_ceilings(side: int) -> Ceilings:
    """The bandwidth is the better of a copy's, counting both directions, and a sum's."""
    source = mx.full((8 * side, side), 0.3, mx.bfloat16)
    square = source[:side]

    def seconds(work: Callable[[], mx.array]) -> float:
        mx.eval(work())
        return median(timeit.repeat(lambda: mx.eval(work()), number=1, repeat=7))

    reading = min(seconds(lambda: -source) / 2, seconds(source.sum))
    return Ceilings(source.nbytes / reading, 2 * side**3 / seconds(lambda: square @ square.T))
