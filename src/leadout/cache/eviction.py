"""Which conversation gives up its pages when the cache is full.

Agents take turns, so the one that has waited longest comes next, and evicting the least recently
used would make them all miss. Each conversation's own rhythm says when it is due back.

The price is that a conversation which has ended stays for a few turns, ahead of a new one. Where
agents end every few turns in a nearly full cache, the least recently used would be the better pick.

Snapshots within a reply serve only if it comes back changed. They wait for the next turn in room
that holds nobody's resume point, and once it has come they are the first to go.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

# A conversation counts as ended after this many times its usual wait. Only other conversations'
# turns pass for it, so that a flood of prompts that continue nothing ends none.
_PATIENCE = 1.5
# A prompt that nothing has continued gets twice the recent waits of others, counted in requests.
_NEWCOMER_PATIENCE, _LEAST_NEWCOMER_WAIT = 2, 4
# A server that has just started knows no waits yet, so its first prompts all get this long.
_FIRST_REQUESTS = 20
# An idle server counts no requests.
_PATIENCE_SECONDS = 1800
_LONGEST_GAP = 256
# How fast a long wait is forgotten, by one conversation and by the server.
_GAP_DECAY, _RECENT_GAP_DECAY = 0.75, 0.9
_REMEMBERED_ENDS = 2**15


@dataclass(eq=False)
class Visit:
    """One request of a conversation. An idle page belongs to the last visit that used it."""

    # The requests that usually come until the conversation's next. `None` until it has come back.
    gap: float | None = None
    # Once a later visit has taken over, what it left behind is of little use.
    is_superseded: bool = False
    # Where the conversation parted from all others, in pages.
    root: int = 0
    # It stands for no request, but owns a request's snapshots that serve only an edited history.
    is_history: bool = False
    # Likewise, for the snapshots within that visit's reply.
    reply_of: "Visit | None" = None
    # When it was last in use, on each of the policy's clocks.
    request: int = 0
    turn: int = 0
    second: float = 0.0


class EvictionPolicy:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._requests = 0
        self._turns = 0
        self._recent_gap = 0.0
        # By the name of a page after which a next turn would resume. It outlasts the page.
        self._ends = OrderedDict[bytes, Visit]()

    def earlier_visit(self, name: bytes) -> Visit | None:
        return self._ends.get(name)

    def arrive(self, earlier: Visit | None, root: int = 0) -> Visit:
        """`earlier` is the visit that the new request continues."""
        self._requests += 1
        visit = Visit(root=earlier.root if earlier else root)
        if earlier:
            earlier.is_superseded = True
            self._turns += 1
            waited = min(self._requests - earlier.request, _LONGEST_GAP)
            visit.gap = max(waited, _GAP_DECAY * (earlier.gap or 0))
            self._recent_gap = max(waited, _RECENT_GAP_DECAY * self._recent_gap)
        self.touch(visit)
        return visit

    def touch(self, visit: Visit) -> None:
        visit.request, visit.turn, visit.second = self._requests, self._turns, self._clock()

    def note_end(self, name: bytes, visit: Visit) -> None:
        self._ends[name] = visit
        self._ends.move_to_end(name)
        if len(self._ends) > _REMEMBERED_ENDS:
            self._ends.popitem(last=False)

    def victims(self, visits: Sequence[Visit]) -> Iterator[Visit]:
        """`visits` has the oldest first. One may be given twice."""
        now, awaited = self._clock(), []
        for visit in visits:
            if not visit.reply_of:
                continue
            if self._has_ended(visit.reply_of) or _is_silent(visit.reply_of, now):
                yield visit
            else:
                awaited.append(visit)
        if awaited:
            yield from (each for each in visits if self._is_left_over(each, now))
            yield from awaited
        yield from self._by_rhythm((each for each in visits if not each.reply_of), now)

    def _by_rhythm(self, visits: Iterable[Visit], now: float) -> Iterator[Visit]:
        """Those that have ended come first, in their order.

        Then come those that are late, those that never came back, and those that are due last.
        """
        others = []
        for visit in visits:
            if self._has_ended(visit) or _is_silent(visit, now):
                yield visit
            else:
                others.append(visit)
        yield from sorted(others, key=self._worth)

    def _is_left_over(self, visit: Visit, now: float) -> bool:
        """A conversation that only seems by its rhythm to have ended may well come back."""
        is_old_history = visit.is_history and self._has_ended(visit)
        return not visit.reply_of and (
            visit.is_superseded or is_old_history or _is_silent(visit, now)
        )

    def _has_ended(self, visit: Visit) -> bool:
        if visit.is_superseded:
            return True
        if visit.gap:
            return self._turns - visit.turn > _PATIENCE * visit.gap
        patience = max(_NEWCOMER_PATIENCE * self._recent_gap, _LEAST_NEWCOMER_WAIT)
        return self._requests > max(visit.request + patience, _FIRST_REQUESTS)

    def _worth(self, visit: Visit) -> tuple[int, float]:
        if not visit.gap:
            return 1, -visit.request
        if (lateness := self._turns - visit.turn - visit.gap) > 0:
            return 0, -lateness
        return 2, -visit.request - visit.gap


def _is_silent(visit: Visit, now: float) -> bool:
    return now - visit.second > _PATIENCE_SECONDS
