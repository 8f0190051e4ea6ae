"""Judging every row of every round by the reference back end."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from leadout.backends.checking.samples import Samples
from leadout.backends.interface import Backend, Block

# Relative errors of a row. Rounding gives about a third of these, and a wrong kernel about 1.
TOLERANCE, FP8_TOLERANCE = 0.03, 0.08
# The rows of the second sequence, which is the first in the page table.
SHORT_ROWS = 40
# After the prefill, rounds take the last rows of the two sequences again.
_ROUNDS = ((1, 0), (16, 0), (5, 19))

# Binds the same random weights to any back end.
Build = Callable[[Backend, Samples], Block]
# Takes rows, their spans and the name of the pass. Gives what a block adds to them.
Run = Callable[[Tensor, Sequence[Sequence[int]], str], Tensor]


class MismatchError(Exception):
    pass


def require_close(found: Tensor, expected: Tensor, tolerance: float, when: str) -> None:
    """No row is excused. One whose result happens to be small is held to the usual size."""
    sizes = expected.norm(dim=1)
    errors = (found.cpu() - expected).norm(dim=1) / sizes.clamp(min=sizes.median())
    if not errors.isfinite().all():
        raise MismatchError(f"gives values that are not finite in {when}")
    if errors.max() > tolerance:
        raise MismatchError(f"differs from the reference by up to {errors.max():.0%} in {when}")


def spans_of(backend: Backend, *spans: Sequence[int]) -> Tensor:
    return torch.tensor(spans, dtype=torch.int32, device=backend.device)


def rounds_equal_prefill(
    run: Run, hidden: Tensor, prefill: Tensor, expected: Tensor, tolerance: float
) -> bool:
    """Raises `MismatchError`, or returns whether the rounds had the prefill's very bits."""
    total, long, same_bits = len(hidden), len(hidden) - SHORT_ROWS, True
    for first, second in _ROUNDS:
        rows = [*range(long - first, long), *range(total - second, total)]
        spans = [0, first, long - first, 1], [first, second, SHORT_ROWS - second, 0]
        when = f"a round of {len(rows)} row(s)"
        found = run(hidden[rows], [span for span in spans if span[1]], when)
        require_close(found, expected[rows], tolerance, when)
        same_bits &= torch.equal(found, prefill[rows])
    return same_bits
