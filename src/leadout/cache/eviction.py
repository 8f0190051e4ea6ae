"""Which conversation gives up its pages when the cache is full.

Agents take turns, so the one that has waited longest comes next, and evicting the least recently
used would make them all miss. Each conversation's own rhythm says when it is due back.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

# A conversation is given up for ended after twice its usual wait, counted in requests,
_PATIENCE, _LEAST_GAP, _LONGEST_GAP = 2, 8, 256
# or after this long, since an idle server counts no requests.
_PATIENCE_SECONDS = 1800
# A prompt that continues nothing ages the others this little, so that a flood of them flushes none.
_NEWCOMER_WEIGHT = 1 / 16
# How fast a long wait is forgotten.
_GAP_DECAY = 0.75
_REMEMBERED_ENDS = 2**15


@dataclass(eq=False)
class Visit:
    """One request of a conversation. An idle page belongs to the last visit that used it."""

    # The requests that usually come until the conversation's next. `None` until it has come back.
    gap: float | None = None
    # Once a later visit has taken over, what it left behind is of little use.
    is_superseded: bool = False
    # When it was last in use, on each of the policy's clocks.
    request: int = 0
    turn: float = 0.0
    second: float = 0.0


class EvictionPolicy:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._requests = 0
        self._turns = 0.0
        # By the name of a page after which a next turn would resume. It outlasts the page.
        self._ends = OrderedDict[bytes, Visit]()

    def earlier_visit(self, name: bytes) -> Visit | None:
        return self._ends.get(name)

    def arrive(self, earlier: Visit | None) -> Visit:
        """`earlier` is the visit that the new request continues."""
        self._requests += 1
        self._turns += 1 if earlier else _NEWCOMER_WEIGHT
        visit = Visit()
        if earlier:
            earlier.is_superseded = True
            waited = self._requests - earlier.request
            visit.gap = min(max(waited, _GAP_DECAY * (earlier.gap or 0)), _LONGEST_GAP)
        self.touch(visit)
        return visit

    def touch(self, visit: Visit) -> None:
        visit.request, visit.turn, visit.second = self._requests, self._turns, self._clock()

    def note_end(self, name: bytes, visit: Visit) -> None:
        self._ends[name] = visit
        self._ends.move_to_end(name)
        if len(self._ends) > _REMEMBERED_ENDS:
            self._ends.popitem(last=False)

    def victims(self, visits: Iterable[Visit]) -> Iterator[Visit]:
        """Given the oldest first, those that have ended come first, in that order.

        Then come those that never came back, the newest first, and last those due latest.
        """
        now, waiting = self._clock(), []
        for visit in visits:
            patience = _PATIENCE * max(visit.gap or 0, _LEAST_GAP)
            is_overdue = self._turns - visit.turn > patience
            if visit.is_superseded or is_overdue or now - visit.second > _PATIENCE_SECONDS:
                yield visit
            else:
                waiting.append(visit)
        yield from sorted(waiting, key=lambda v: (v.gap is not None, -v.request - (v.gap or 0)))
