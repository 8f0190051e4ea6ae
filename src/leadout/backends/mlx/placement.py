"""Where the pages of full layers lie. MLX has no paged attention, so they are kept in order.

A *stretch* is the consecutive pages that the same sequences hold: a shared prefix, or what follows
it. Each stretch lies in one run of places, which attention reads as a view. A page that is in the
way, most often an idle one, changes places with the page that belongs there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.integer]


class Moves(NamedTuple):
    """What was at each source must be copied to its target, all at once."""

    sources: Numbers
    targets: Numbers


class Placement:
    def __init__(self, pages: int) -> None:
        self.places = np.arange(pages)  # by page
        self._pages = np.arange(pages)  # by place

    def arrange(self, sequences: Sequence[Numbers]) -> Moves | None:
        """Each sequence is its pages, in order."""
        if all(map(self._is_in_order, sequences)):
            return None
        stretches = sorted(self._stretches(sequences), key=len, reverse=True)
        if all(map(self._is_in_order, stretches)):
            return None
        starts = self._starts(stretches) or self._spread(stretches)
        pages = np.concatenate(stretches)
        targets = np.concatenate(
            [np.arange(at, at + len(each)) for at, each in zip(starts, stretches, strict=True)]
        )
        moving = self.places[pages] != targets
        sources, targets = self.places[pages[moving]], targets[moving]
        displaced, vacated = np.setdiff1d(targets, sources), np.setdiff1d(sources, targets)
        moves = Moves(np.concatenate([sources, displaced]), np.concatenate([targets, vacated]))
        self._pages[moves.targets] = self._pages[moves.sources]
        self.places[self._pages[moves.targets]] = moves.targets
        return moves

    def runs(self, pages: Numbers) -> list[range]:
        """The places of these pages, in their order."""
        parts = _split(places := self.places[pages], np.diff(places) != 1)
        return [range(int(part[0]), int(part[-1]) + 1) for part in parts]

    def _is_in_order(self, pages: Numbers) -> bool:
        return bool((np.diff(self.places[pages]) == 1).all())

    def _stretches(self, sequences: Sequence[Numbers]) -> list[Numbers]:
        holders = np.zeros(len(self.places), np.int64)  # a number for each set of sequences
        for index, pages in enumerate(sequences):
            sets = np.unique(holders[pages], return_inverse=True)[1]
            holders[pages] = (index + 1) * len(holders) + sets
        parts = (part for own in sequences for part in _split(own, np.diff(holders[own]) != 0))
        return list({int(part[0]): part for part in parts}.values())

    def _starts(self, stretches: Sequence[Numbers]) -> list[int] | None:
        """Each stays where most of it is, unless a longer one is there. Else it takes a gap."""
        gaps, starts = [range(len(self.places))], {}

        def claim(index: int, gap: range, start: int) -> None:
            starts[index] = start
            gaps.remove(gap)
            gaps.extend((range(gap.start, start), range(start + len(stretches[index]), gap.stop)))

        for index, pages in enumerate(stretches):
            shifts = self.places[pages] - np.arange(len(pages))
            values, counts = np.unique(shifts, return_counts=True)
            start = int(values[counts.argmax()])
            if gap := next((g for g in gaps if start in g and start + len(pages) <= g.stop), None):
                claim(index, gap, start)
        for index, pages in enumerate(stretches):
            if index not in starts:
                gap = max(gaps, key=len)
                if (room := len(gap) - len(pages)) < 0:
                    return None
                # Whatever lies before the gap may grow too.
                claim(index, gap, gap.start + (room // 2 if gap.start else 0))
        return [starts[index] for index in range(len(stretches))]

    def _spread(self, stretches: Sequence[Numbers]) -> list[int]:
        """All of them anew, with equal room to grow."""
        sizes = np.array([len(each) for each in stretches])
        sizes += (len(self.places) - sizes.sum()) // len(sizes)
        return [int(start) for start in sizes.cumsum() - sizes]


def _split(values: Numbers, breaks: NDArray[np.bool_]) -> list[Numbers]:
    return np.split(values, np.flatnonzero(breaks) + 1)
