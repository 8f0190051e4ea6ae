"""Judging every row of every round, and every pick, by the reference back end."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from leadout.backends.checking.samples import Samples
from leadout.backends.interface import Activations, Backend, Block, Pick, Picked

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


def require_same_picks(
    backend: Backend, reference: Backend, upload: Callable[[Tensor], Activations]
) -> None:
    logits = 3 * Samples().normal(2, 5000)
    edited = logits[1].topk(3).indices.int().numpy()
    edits = np.array([[-1, 1.5, 0.5]] * 3, np.float32)
    plain = [Pick(0), Pick(1, 1.0, 20, noise_key=2**63 + 5), Pick(0, 1.5, 0, 0.9, 0.001, 7)]
    allowed = np.full(150, 0x5555AAAA, np.int32)
    others = [
        Pick(1, 0.7, 5, 0.8, 0.0, 9, edited, edits, allowed),
        Pick(0, forced=11, logprobs=3),
        Pick(0, allowed=allowed[:2]),
    ]
    names = torch.arange(5000, dtype=torch.int32) * 2
    for picks, tokens in [([*plain, *others], None), (plain, names)]:
        own = None if tokens is None else tokens.to(backend.device)
        found = _numbers(backend.pick(upload(logits), picks, tokens=own, confidence=True))
        expected = _numbers(reference.pick(logits, picks, tokens=tokens, confidence=True))
        if len(found) != len(expected) or not np.allclose(found, expected, rtol=0, atol=1e-3):
            raise MismatchError(f"gives {found}, and the reference {expected}")


def _numbers(results: Sequence[Picked]) -> list[float]:
    numbers: list[float] = []
    for token, confidence, logprobs in results:
        numbers += token, confidence
        if logprobs:
            numbers += logprobs.chosen, *itertools.chain(*logprobs.top)
    return numbers
