"""Snapshots of the recurrent layers, each of which is one large page.

A running request has its state in its slot, so it never waits for a page: a snapshot for which
there is none is not taken. Besides those at its `Snapshots`, one follows it from round to round,
to be its resume point wherever it stops.
"""

from collections.abc import Callable, Sequence

from leadout.backends.paging import PAGE_TOKENS, STATE
from leadout.cache.eviction import Visit
from leadout.cache.lease import Lease
from leadout.cache.pages import PagePool
from leadout.cache.write_back import WriteBack


class StateSnapshots:
    """It writes a slot's table as `PagedCache` describes it."""

    def __init__(
        self,
        pool: PagePool,
        write_table: Callable[[int, int, Sequence[int]], None],
        table_width: int,
        disk: WriteBack | None,
    ) -> None:
        self._pool, self._disk = pool, disk
        self._write_table, self._last_place = write_table, table_width - 1

    def open(self, lease: Lease, page: int | None) -> None:
        """`page` is the snapshot that it starts from."""
        start = lease.states_end = lease.complete_pages
        lease.states, lease.latest_state = {}, None
        self._write_table(lease.slot, 0, [start * PAGE_TOKENS])
        if page is not None:
            lease.states[start] = page
            self._write_table(lease.slot, start, [page + 1])

    def refresh_passed(self, lease: Lease) -> None:
        """Earlier requests took these, perhaps where a message ended a few tokens later."""
        for end in sorted((lease.snapshots.shared | lease.snapshots.ends) - {0}):
            places = range(end, min(end + 1, lease.complete_pages) + 1)
            if place := next((each for each in places if self._has(lease, each)), None):
                self._pool.hand_over(lease.name(place - 1), self._owner(lease, end))
                if self._disk:
                    self._disk.note_used([lease.entry(STATE, place - 1)])

    def reserve(self, lease: Lease, length: int, *, keeps: bool) -> None:
        places = range(lease.states_end + 1, min(length // PAGE_TOKENS, self._last_place) + 1)
        if not places:
            return
        snapshots = lease.snapshots
        ranked = (snapshots.ends, snapshots.shared, {places[-1]}, snapshots.in_prompt)
        for place in (each for kind in ranked for each in sorted(kind) if keeps and each in places):
            if self._pool.available and place not in lease.states and not self._has(lease, place):
                [lease.states[place]] = self._pool.take(1)
        entries = [lease.states.get(place, -1) + 1 for place in places]
        self._write_table(lease.slot, places[0], entries)
        lease.states_end = places[-1]

    def advance(self, lease: Lease, complete: int) -> bool:
        """Offers the snapshots that have been taken. Returns whether it gave up any page."""
        passed = sorted(place for place in lease.states if place <= complete)
        for place in passed:
            page, name = lease.states.pop(place), lease.name(place - 1)
            # A twin may be another conversation's resume point, and would leave with this one's.
            is_new = place > lease.complete_pages and self._pool.find(name) is None
            if is_new:
                self._pool.name(page, name, None)
                self._supersede_latest(lease)
                if place not in lease.snapshots.in_prompt:
                    lease.latest_state = place
                elif self._disk:
                    self._disk.offer(lease.entry(STATE, place - 1))
            self._pool.release(page, self._owner(lease, place))
        return bool(passed)

    def close(self, lease: Lease) -> None:
        for place, page in lease.states.items():
            self._pool.release(page, self._owner(lease, place))
        if self._disk and lease.latest_state:
            self._disk.offer(lease.entry(STATE, lease.latest_state - 1))
        lease.states = {}

    def _has(self, lease: Lease, place: int) -> bool:
        return place <= lease.reusable_pages and self._pool.find(lease.name(place - 1)) is not None

    def _supersede_latest(self, lease: Lease) -> None:
        assert lease.visit
        place, lease.latest_state = lease.latest_state, None
        if place in lease.snapshots.in_reply:
            self._pool.hand_over(lease.name(place - 1), lease.reply)
        elif place:
            self._pool.discard(lease.name(place - 1), lease.visit)

    def _owner(self, lease: Lease, place: int) -> Visit:
        """Those that are less likely to serve are the first to go, like those within a reply."""
        assert lease.visit
        if place in lease.snapshots.shared:
            return lease.shared
        is_resume_point = place in lease.snapshots.ends or place == lease.latest_state
        return lease.visit if is_resume_point else lease.reply
