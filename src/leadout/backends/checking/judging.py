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

# Spans that follow the prefill, each with its first row among those of the prefill.
Round = Sequence[tuple[int, int, int, int]]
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


def last_rows_again(long: int) -> list[Round]:
    """For a block that can go back to any position."""
    return [
        [
            (long - first, first, long - first, 1),
            (long + SHORT_ROWS - second, second, SHORT_ROWS - second, 0),
        ]
        for first, second in ((1, 0), (16, 0), (5, 19))
    ]


def resumed_with_drafts(long: int) -> list[Round]:
    """Slot 2 starts from a snapshot of the long sequence. Some of its drafts are rejected."""
    return [
        [(32, 16, 32, 2)],
        [(37, 1, 37, 2)],
        [(38, 5, 38, 2), (long, 19, 0, 0)],
        [(43, 1, 43, 2), (long + 19, 3, 19, 0)],
    ]


def rounds_equal_prefill(
    run: Run,
    rounds: Sequence[Round],
    hidden: Tensor,
    prefill: Tensor,
    expected: Tensor,
    tolerance: float,
) -> bool:
    """Raises `MismatchError`, or returns whether the rounds had the prefill's very bits."""
    same_bits = True
    for each in rounds:
        rows: list[int] = []
        spans = []
        for first, count, position, slot in each:
            spans += [[len(rows), count, position, slot]] if count else []
            rows += range(first, first + count)
        when = f"a round of {len(rows)} row(s)"
        found = run(hidden[rows], spans, when)
        require_close(found, expected[rows], tolerance, when)
        same_bits &= torch.equal(found, prefill[rows])
    return same_bits
