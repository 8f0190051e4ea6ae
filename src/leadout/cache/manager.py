"""Which pages each running request holds, and which prefixes can be reused.

Each `CacheGroup` of layers has its own pages. A page's name is a hash of the request's salt and all
the tokens up to its end. Full layers keep every page for reuse. Other groups give up pages as the
request moves on, except at its `Snapshots` and wherever it stops. A prefix can be resumed where
every group has what its next row sees, in memory or on disk. `states.py` has the recurrent layers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from leadout.backends.paging import FULL, PAGE_TOKENS, STATE, CacheGroup, pages_for
from leadout.cache.eviction import EvictionPolicy
from leadout.cache.lease import Holding, Lease
from leadout.cache.pages import PagePool
from leadout.cache.sizing import CachePlan
from leadout.cache.snapshots import is_needed, pages_at
from leadout.cache.states import StateSnapshots
from leadout.cache.tier import Tier
from leadout.cache.write_back import WriteBack

# Writes pages into a page table: (group, slot, first index, pages).
TableWriter = Callable[[CacheGroup, int, int, Sequence[int]], None]


class Prefix(NamedTuple):
    """How many of a request's tokens need no computing, and how many without the disk."""

    tokens: int = 0
    tokens_in_memory: int = 0

    @property
    def needs_disk(self) -> bool:
        return self.tokens > self.tokens_in_memory


class KvCache:
    def __init__(
        self,
        plan: CachePlan,
        write_table: TableWriter,
        *,
        keep_prefixes: bool,
        disk: Tier | None = None,
    ) -> None:
        self._policy = EvictionPolicy()
        self.pools = {group: PagePool(pages, self._policy) for group, pages in plan.pages.items()}
        self._windows = [group for group in self.pools if group not in (FULL, STATE)]
        self.is_recurrent, self.lookahead = STATE in self.pools, plan.lookahead
        self.slots = plan.max_running
        self.disk = WriteBack(disk, self.pools) if disk else None
        self._states = None
        if states := self.pools.get(STATE):
            write = partial(write_table, STATE)
            self._states = StateSnapshots(states, write, plan.pages_per_slot, self.disk)
        # It is open, but cannot run until `finish_restore` says so.
        self._restoring: Lease | None = None
        self._write_table = write_table
        self._keep_prefixes = keep_prefixes
        self._free_slots = list(reversed(range(plan.max_running)))

    @property
    def usage(self) -> float:
        needed = (pool for group, pool in self.pools.items() if group != STATE)
        return max(1 - pool.available / pool.size for pool in needed)

    @property
    def has_slot(self) -> bool:
        return bool(self._free_slots)

    def find_prefix(self, lease: Lease) -> Prefix:
        if not (self._keep_prefixes and lease.reuse):
            return Prefix()

        def in_memory(group: CacheGroup, index: int) -> bool:
            return self.pools[group].find(lease.name(index)) is not None

        near = self._resumable(lease, in_memory)
        far = self._resumable(lease, partial(self._has, lease)) if self.disk else near
        return Prefix(far * PAGE_TOKENS, near * PAGE_TOKENS)

    def may_cover(self, lease: Lease, tokens: int) -> bool:
        """A quick test that `find_prefix` could now give so many from memory."""
        full, index = self.pools.get(FULL), tokens // PAGE_TOKENS - 1
        return not full or index < 0 or full.find(lease.name(index)) is not None

    def open(self, lease: Lease, prefix: Prefix) -> bool:
        """Take a slot, the prefix's pages, and full layers' pages for all the tokens so far."""
        reused = prefix.tokens // PAGE_TOKENS
        found = {
            group: [pool.find(lease.name(i)) for i in range(group.first_needed(reused), reused)]
            for group, pool in self.pools.items()
        }
        for group, pool in self.pools.items():
            wanted = sum(page is None or pool.is_idle(page) for page in found[group])
            wanted += pages_for(len(lease.tokens)) - reused if group == FULL else 0
            if wanted > pool.available:
                return False
        # Where two prompts part, as after one document in a message, a third is likely to.
        parting = reused
        if FULL in self.pools and self._keep_prefixes and lease.reuse:
            while parting < lease.reusable_pages and self._has(lease, FULL, parting):
                parting += 1
        lease.snapshots.add(reused)
        lease.snapshots.add(parting)
        if lease.visit is None:
            self._arrive(lease, parting)
            is_inside = FULL in self.pools and 0 < parting < lease.reusable_pages
            if is_inside and self.pools[FULL].is_continued(lease.name(parting - 1)):
                lease.parted_at = parting * PAGE_TOKENS
        lease.slot, lease.complete_pages = self._free_slots.pop(), reused
        lease.restored_tokens = prefix.tokens - prefix.tokens_in_memory
        for group, pages in found.items():
            self._hold(lease, group, group.first_needed(reused), pages)
        if self._keeps(lease):
            # A system prompt's snapshot is in use too, though the request starts beyond it.
            for group in self._windows:
                for index in pages_at(group, lease.snapshots.shared):
                    self.pools[group].hand_over(lease.name(index), lease.shared)
            self._refresh_passed(lease)
            if self._states:
                self._states.refresh_passed(lease)
        if FULL in self.pools:
            self._grow(lease, FULL, pages_for(len(lease.tokens)))
        if lease.unrestored:
            assert self.disk and not self._restoring
            self._restoring = lease
            self.disk.tier.start_restore(lease.unrestored)
        return True

    def finish_restore(self) -> bool | None:
        """`None` while it runs. If it failed, the lease must be closed and looked up again."""
        lease = self._restoring
        assert lease and self.disk
        if (unreadable := self.disk.tier.restore_result()) is None:
            return None
        for entry, page in lease.unrestored.items():
            if entry not in unreadable:
                self._name(lease, entry.group, entry.place, page)
        lease.on_disk |= dict.fromkeys(unreadable, False)
        lease.unrestored = {entry: lease.unrestored[entry] for entry in unreadable}
        self._restoring = None
        return not unreadable

    def reserve(self, lease: Lease, length: int) -> bool:
        """Hold pages for all the positions below `length`, or take none."""
        end = pages_for(length)
        for group, holding in lease.holdings.items():
            if end - holding.end > self.pools[group].available:
                return False
        for group in lease.holdings:
            self._grow(lease, group, end)
        if self._states:
            self._states.reserve(lease, length, keeps=self._keeps(lease))
        return True

    def advance(self, lease: Lease, computed: int) -> bool:
        """Name the pages that are now complete, and give up those behind the windows.

        Returns whether it gave up a page that another request may be waiting for.
        """
        complete = computed // PAGE_TOKENS
        if complete > lease.complete_pages:
            self._complete(lease, complete)
        made_room = bool(self._states and self._states.advance(lease, complete))
        lease.complete_pages = complete
        return made_room

    def close(self, lease: Lease) -> None:
        assert lease.visit
        if self._restoring is lease:
            assert self.disk
            self.disk.tier.cancel_restore()
            self._restoring = None
        self._policy.touch(lease.visit)
        unwritten = {(entry.group, entry.place) for entry in lease.unrestored}
        for group, holding in lease.holdings.items():
            # Last pages first: a prefix is of no use without its start.
            for index in reversed(range(holding.first, holding.end)):
                page = holding.pages[index - holding.first]
                is_whole = index < lease.complete_pages and (group, index) not in unwritten
                if self._keeps(lease) and is_whole:
                    if self.disk and self.pools[group].find(lease.name(index)) is None:
                        self.disk.offer(lease.entry(group, index))
                    self._name(lease, group, index, page)
                self.pools[group].release(page, lease.visit)
        if self._states:
            self._states.close(lease)
        if self._keeps(lease) and not unwritten:
            self._leave(lease)
        lease.holdings, lease.unrestored = {}, {}
        lease.on_disk = {entry: False for entry, is_there in lease.on_disk.items() if not is_there}
        self._free_slots.append(lease.slot)

    def shut_down(self) -> None:
        """Save what is still unsaved, and let go of the back end's memory."""
        if self.disk:
            self.disk.close()
            self.disk = self._states = None

    def _keeps(self, lease: Lease) -> bool:
        """A page that is never named is neither found again nor written to the disk."""
        return self._keep_prefixes and lease.keep

    def _complete(self, lease: Lease, complete: int) -> None:
        assert lease.visit
        self._policy.touch(lease.visit)
        dropped = lease.snapshots.follow_reply() if self._keeps(lease) else ()
        for group, holding in lease.holdings.items():
            for index in range(lease.complete_pages, complete):
                is_kept = group == FULL or is_needed(group, index, lease.snapshots.in_prompt)
                if self._keeps(lease) and is_kept:
                    self._name(lease, group, index, holding.pages[index - holding.first])
                    if self.disk:
                        self.disk.offer(lease.entry(group, index))
        for group in self._windows:
            self._release_before(lease, group, group.first_needed(complete))
            for index in pages_at(group, dropped):
                if not is_needed(group, index, lease.snapshots.in_reply):
                    self.pools[group].discard(lease.name(index), lease.reply)

    def _resumable(self, lease: Lease, has: Callable[[CacheGroup, int], bool]) -> int:
        end = lease.reusable_pages
        if FULL in self.pools:
            end = next((index for index in range(end) if not has(FULL, index)), end)
        while True:
            seen = (
                (each, i)
                for each in self.pools
                if each != FULL
                for i in range(each.first_needed(end), end)
            )
            # A prefix that ends later than a missing page would see it too.
            if (gap := next((i for each, i in seen if not has(each, i)), None)) is None:
                return end
            end = gap

    def _has(self, lease: Lease, group: CacheGroup, index: int) -> bool:
        """In memory or on disk."""
        if self.pools[group].find(lease.name(index)) is not None:
            return True
        if not self.disk:
            return False
        if (entry := lease.entry(group, index)) not in lease.on_disk:
            lease.on_disk[entry] = self.disk.tier.has(entry)
        return lease.on_disk[entry]

    def _arrive(self, lease: Lease, parting: int) -> None:
        earlier, end = None, lease.reusable_pages if self._keep_prefixes and lease.reuse else 0
        while end and not (earlier := self._policy.earlier_visit(lease.name(end - 1))):
            end -= 1
        lease.once_cached_tokens = end * PAGE_TOKENS
        # A long prompt that only shares a short one's system prompt does not continue it.
        visit = self._policy.arrive(earlier if 2 * end >= lease.reusable_pages else None, parting)
        lease.visit = lease.reply.reply_of = visit
        lease.snapshots.add(visit.root, is_shared=True)
        self._policy.touch(lease.shared)
        self._policy.touch(lease.history)

    def _refresh_passed(self, lease: Lease) -> None:
        """At its start as well as its end, since what it writes meanwhile may push them out."""
        if self.disk:
            passed = [place for place in lease.snapshots.in_prompt if place <= lease.complete_pages]
            for group in self._windows:
                self.disk.note_used(lease.entries(group, passed))

    def _release_before(self, lease: Lease, group: CacheGroup, first: int) -> None:
        pool, holding = self.pools[group], lease.holdings[group]
        for index, page in enumerate(holding.pages[: first - holding.first], holding.first):
            owner = lease.owner(group, index)
            # A twin may be another conversation's resume point, and would leave with this reply's.
            if owner is lease.reply and pool.find(lease.name(index)) is None:
                self._name(lease, group, index, page)
            pool.release(page, owner)
        del holding.pages[: first - holding.first]
        holding.first = first

    def _leave(self, lease: Lease) -> None:
        assert lease.visit
        complete, snapshots = lease.complete_pages, lease.snapshots
        in_reply = [place for place in snapshots.in_reply if place < complete]
        for end in (*snapshots.ends, *in_reply, complete):
            if 0 < end <= complete:
                self._policy.note_end(lease.name(end - 1), lease.visit)
        if not self.disk:
            return
        self._refresh_passed(lease)
        for group in self.pools:
            self.disk.note_used(lease.entries(group, [complete]))
        # Only now is it known which of the reply's snapshots stay.
        for group in self._windows:
            for entry in lease.entries(group, in_reply):
                if not is_needed(group, entry.place, snapshots.in_prompt | {complete}):
                    self.disk.offer(entry._replace(is_spare=True))

    def _hold(self, lease: Lease, group: CacheGroup, first: int, found: list[int | None]) -> None:
        pool = self.pools[group]
        for page in found:
            if page is not None:
                pool.share(page)
        fresh = iter(pool.take(found.count(None)))
        holding = Holding(first)
        for index, page in enumerate(found, first):
            if page is None:
                page = lease.unrestored[lease.entry(group, index)] = next(fresh)
            holding.pages.append(page)
        if self._states and group == STATE:
            self._states.open(lease, next(iter(holding.pages), None))
        else:
            lease.holdings[group] = holding
            self._write_table(group, lease.slot, first, holding.pages)

    def _name(self, lease: Lease, group: CacheGroup, index: int, page: int) -> None:
        parent = lease.name(index - 1) if group == FULL and index else None
        self.pools[group].name(page, lease.name(index), parent)

    def _grow(self, lease: Lease, group: CacheGroup, end: int) -> None:
        holding = lease.holdings[group]
        if end > holding.end:
            pages = self.pools[group].take(end - holding.end)
            self._write_table(group, lease.slot, holding.end, pages)
            holding.pages += pages
