"""Which routed experts belong in the fast tier: those that were used most, of late.

Routing is skewed, and a round passes through every layer before it returns to one. That is the
worst order for plain LRU, which evicts each expert shortly before it is wanted again.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from leadout.backends.offload import ExpertTiers

# A use counts half after so many rows.
_HALF_LIFE_ROWS = 64
_ROWS_BETWEEN_MOVES = 8
# Moves may copy this share of the bytes that misses have cost, so a placement that works is left
# alone. An expert must also be ahead by so many uses, or it would not repay its copy.
_COPY_SHARE = 1 / 4
_LEAST_LEAD = 6.0


class Swaps(NamedTuple):
    """Pairs of experts of one size."""

    arriving: NDArray[np.intp]
    leaving: NDArray[np.intp]


class Placement:
    """It keeps as many experts of each size in the fast tier as it starts with."""

    def __init__(self, sizes: NDArray[np.int64], fast: NDArray[np.bool_], *, copies: bool) -> None:
        """`copies` says whether a swap takes time."""
        self.fast = fast.copy()
        self._sizes = sizes
        self._classes = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        self._copies = copies
        self._scores = np.zeros(len(sizes), np.float32)
        self._rows_since_moves = 0
        self._credit_bytes = 0.0

    def observe(self, rows: int, routed_rows: NDArray[np.int32], missed_bytes: int) -> None:
        """Of a round. A long chunk counts for no more rows than the scores remember."""
        kept = 0.5 ** (rows / _HALF_LIFE_ROWS)
        self._scores *= kept
        self._scores += routed_rows * np.float32((1 - kept) * _HALF_LIFE_ROWS / np.log(2) / rows)
        self._rows_since_moves += rows
        self._credit_bytes += _COPY_SHARE * missed_bytes

    def rebalance(self) -> Swaps | None:
        """The best swaps that the budget allows, which count as made."""
        if self._rows_since_moves < _ROWS_BETWEEN_MOVES:
            return None
        self._rows_since_moves = 0
        arriving, leaving = map(np.concatenate, zip(*map(self._pairs, self._classes), strict=True))
        if self._copies:
            order = np.argsort(self._scores[leaving] - self._scores[arriving], kind="stable")
            spent = np.cumsum(self._sizes[arriving[order]])
            affordable = order[spent <= self._credit_bytes]
            # Credit is saved only towards a swap that is wanted.
            left = self._credit_bytes - self._sizes[arriving[affordable]].sum()
            self._credit_bytes = left if len(affordable) < len(order) else 0.0
            arriving, leaving = arriving[affordable], leaving[affordable]
        self.fast[arriving], self.fast[leaving] = True, False
        return Swaps(arriving, leaving) if len(arriving) else None

    def _pairs(self, experts: NDArray[np.intp]) -> Swaps:
        """The most used slow ones with the least used fast ones, as long as they are ahead."""
        scores, lead = self._scores, _LEAST_LEAD * self._copies
        fast, slow = experts[self.fast[experts]], experts[~self.fast[experts]]
        slow = slow[scores[slow] > scores[fast].min(initial=np.inf) + lead]
        fast = fast[scores[fast] < scores[slow].max(initial=-np.inf) - lead]
        count = min(len(slow), len(fast))
        slow, fast = slow[np.argsort(-scores[slow])[:count]], fast[np.argsort(scores[fast])[:count]]
        ahead = scores[slow] > scores[fast] + lead
        return Swaps(slow[ahead], fast[ahead])


class ExpertCache:
    """Keeps a back end's tiers as the placement wants them."""

    def __init__(self, tiers: ExpertTiers) -> None:
        self.tiers = tiers
        self._placement = Placement(tiers.sizes, tiers.fast, copies=tiers.copies)
        self.misses = self.missed_bytes = 0

    def after_round(self, rows: int) -> int:
        """Once its results have been waited for. Returns its misses."""
        routed_rows, misses, missed_bytes = self.tiers.take_usage()
        self.misses += misses
        self.missed_bytes += missed_bytes
        self._placement.observe(rows, routed_rows, missed_bytes)
        if swaps := self._placement.rebalance():
            self.tiers.swap(*swaps)
        return misses
