"""A delta net's states, for the back ends that keep them in arrays which never change."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from leadout.backends.interface import DELTA_TAPS, Activations, Span
from leadout.backends.paging import PAGE_TOKENS, PagedCache

EARLIER_ROWS = DELTA_TAPS - 1


class State(NamedTuple):
    # [value heads, value channels, key channels]
    matrices: Activations
    # The projections of the rows that the convolution still sees, and of any later rows.
    rows: Activations


class Recurrence(ABC):
    def __init__(self, cache: PagedCache) -> None:
        self._table, self._draft_rows = cache.page_table, cache.draft_rows
        # By slot, with the position that each has reached.
        self._live: dict[int, tuple[int, State]] = {}

    @abstractmethod
    def _joined(self, parts: Sequence[Activations]) -> Activations: ...

    @abstractmethod
    def _scan(self, state: State) -> tuple[Activations, Activations]:
        """Each later row's `query @ S`, and the matrices after the last."""

    @abstractmethod
    def _kept(self, state: State) -> State:
        """It must not hold on to the rest of a long span's rows."""

    @abstractmethod
    def _load(self, page: int | None) -> State:
        """Without a page, the state before any token."""

    @abstractmethod
    def _save(self, page: int, state: State) -> None: ...

    def _advance(self, span: Span, projected: Activations) -> Activations:
        """What `_scan` gives for a span, from the projections of all the rows of its pass."""
        first, end = span.first_position, span.first_position + span.rows
        origin, (matrices, earlier) = self._state_before(span)
        rows = self._joined([earlier, projected[span.first_row : span.first_row + span.rows]])
        held = first + 1 if span.rows <= 1 + self._draft_rows else end
        later = first // PAGE_TOKENS + 1
        entries = enumerate(self._table[span.slot, later : end // PAGE_TOKENS + 1].tolist(), later)
        pages = {place * PAGE_TOKENS: entry - 1 for place, entry in entries if entry}
        results = []
        for start, stop in itertools.pairwise(sorted({origin, held, end, *pages})):
            seen = rows[start - origin : stop - origin + EARLIER_ROWS]
            result, matrices = self._scan(State(matrices, seen))
            results.append(result)
            if stop == held:
                self._live[span.slot] = held, self._kept(State(matrices, rows[held - origin :]))
            if stop in pages:
                self._save(pages[stop], State(matrices, seen[-EARLIER_ROWS:]))
        return self._joined(results)[first - origin :]

    def _state_before(self, span: Span) -> tuple[int, State]:
        """A position, and the state there with the rows that lead from it to the span."""
        first, table = span.first_position, self._table[span.slot]
        if first == table[0]:
            return first, self._load(int(table[first // PAGE_TOKENS]) - 1 if first else None)
        origin, (matrices, rows) = self._live[span.slot]
        if not EARLIER_ROWS <= (count := EARLIER_ROWS + first - origin) <= len(rows):
            raise ValueError("a span does not go on from its slot's state")
        return origin, State(matrices, rows[:count])
