"""Statistics of few samples."""

import math
import statistics
from collections.abc import Iterable

_Z_95 = statistics.NormalDist().inv_cdf(0.975)


def wilson(count: int, of: int) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal one, it holds at none and at all."""
    centre = count + _Z_95**2 / 2
    margin = _Z_95 * math.sqrt(count * (of - count) / of + _Z_95**2 / 4)
    low, high = ((centre + sign * margin) / (of + _Z_95**2) for sign in (-1, 1))
    return (0.0 if count == 0 else low, 1.0 if count == of else high)


def median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
