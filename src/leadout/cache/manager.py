"""Which pages each running request holds, and which prefixes can be reused.

Layers with the same window form a group with its own pages. A page's name is a hash of the
request's salt and all the tokens up to its end. Full layers keep every page for reuse. Window
layers give up pages as the window moves on, except at snapshots: the prompt's end, some message
ends, regular intervals, where it parts from an earlier prompt, and wherever the request stops. A
prefix can be resumed where every group has what its next row sees.
"""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from leadout.backends.interface import PAGE_TOKENS
from leadout.cache.pages import PagePool
from leadout.cache.sizing import CachePlan, pages_for

_SNAPSHOT_INTERVAL = 4096 // PAGE_TOKENS
# Of a long history's message ends only the first and last few are kept, or one cold prompt would
# evict the snapshots of every other conversation.
_FIRST_BRANCHES, _LAST_BRANCHES = 2, 4

# Writes pages into a page table: (window, slot, first index, pages).
TableWriter = Callable[[int | None, int, int, Sequence[int]], None]


@dataclass
class _Holding:
    """A request's consecutive pages in one group."""

    first: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class Lease:
    """One request's share of the cache. `tokens` is the request's own growing list."""

    def __init__(
        self, tokens: Sequence[int], branch_points: Sequence[int], reuse: bool, salt: bytes = b""
    ) -> None:
        self.tokens = tokens
        self.reuse = reuse
        self.slot = 0
        self.holdings: dict[int | None, _Holding] = {}
        self.complete_pages = 0
        points = [
            *branch_points[:_FIRST_BRANCHES],
            *branch_points[-_LAST_BRANCHES:],
            len(tokens) - 1,
        ]
        self.snapshots = {point // PAGE_TOKENS for point in points}
        self._names: list[bytes] = []
        # Hashed in a way of its own, so that no salt can pose as another's pages.
        self._root = hashlib.blake2b(salt, digest_size=16, person=b"salt").digest()

    def name(self, index: int) -> bytes:
        while (count := len(self._names)) <= index:
            content = array("i", self.tokens[count * PAGE_TOKENS : (count + 1) * PAGE_TOKENS])
            before = self._names[-1] if count else self._root
            self._names.append(hashlib.blake2b(before + content.tobytes(), digest_size=16).digest())
        return self._names[index]

    def in_snapshot(self, index: int, window: int) -> bool:
        return any(
            end % _SNAPSHOT_INTERVAL == 0 or end in self.snapshots
            for end in range(index + 1, index + 1 + pages_for(window - 1))
        )


def _first_visible(end: int, window: int | None) -> int:
    """The first page that the row after `end` whole pages can see."""
    return 0 if window is None else max(end - pages_for(window - 1), 0)


class KvCache:
    def __init__(self, plan: CachePlan, write_table: TableWriter, *, keep_prefixes: bool) -> None:
        self.pools = {window: PagePool(pages) for window, pages in plan.pages.items()}
        self.slots = plan.max_running
        self._write_table = write_table
        self._keep_prefixes = keep_prefixes
        self._free_slots = list(reversed(range(plan.max_running)))

    @property
    def usage(self) -> float:
        return max(1 - pool.available / pool.size for pool in self.pools.values())

    @property
    def has_slot(self) -> bool:
        return bool(self._free_slots)

    def reusable_tokens(self, lease: Lease) -> int:
        """The last token is never reused, since its logits are needed."""
        if not (self._keep_prefixes and lease.reuse):
            return 0
        best, last_missing = 0, dict.fromkeys(self.pools, -1)
        for index in range((len(lease.tokens) - 1) // PAGE_TOKENS):
            for window, pool in self.pools.items():
                if pool.find(lease.name(index)) is None:
                    last_missing[window] = index
            if last_missing.get(None, -1) >= 0:
                break
            if all(gap < _first_visible(index + 1, w) for w, gap in last_missing.items()):
                best = index + 1
        return best * PAGE_TOKENS

    def open(self, lease: Lease, reused_tokens: int) -> bool:
        """Take a slot, the reused pages, and full layers' pages for all the tokens so far."""
        reused = reused_tokens // PAGE_TOKENS
        holdings = {}
        for window, pool in self.pools.items():
            first = _first_visible(reused, window)
            found = (pool.find(lease.name(index)) for index in range(first, reused))
            holdings[window] = _Holding(first, [page for page in found if page is not None])
            assert holdings[window].end == reused
        if full := self.pools.get(None):
            wanted = pages_for(len(lease.tokens)) - reused
            if wanted + sum(map(full.is_idle, holdings[None].pages)) > full.available:
                return False
        lease.slot, lease.holdings, lease.complete_pages = self._free_slots.pop(), holdings, reused
        for window, holding in holdings.items():
            for page in holding.pages:
                self.pools[window].share(page)
            self._write_table(window, lease.slot, holding.first, holding.pages)
        if full:
            self._grow(lease, None, pages_for(len(lease.tokens)))
            # Where two prompts part, as after one document in a message, a third is likely to.
            shared, last = reused, (len(lease.tokens) - 1) // PAGE_TOKENS
            while shared < last and full.find(lease.name(shared)) is not None:
                shared += 1
            lease.snapshots.add(shared)
        return True

    def reserve(self, lease: Lease, length: int) -> bool:
        """Hold pages for all the positions below `length`, or take none."""
        end = pages_for(length)
        for window, holding in lease.holdings.items():
            if end - holding.end > self.pools[window].available:
                return False
        for window in lease.holdings:
            self._grow(lease, window, end)
        return True

    def advance(self, lease: Lease, computed: int) -> None:
        """Name the pages that are now complete, and give up those behind the windows."""
        complete = computed // PAGE_TOKENS
        if complete == lease.complete_pages:
            return
        for window, holding in lease.holdings.items():
            pool = self.pools[window]
            for index in range(lease.complete_pages, complete):
                if self._keep_prefixes and (window is None or lease.in_snapshot(index, window)):
                    pool.name(holding.pages[index - holding.first], lease.name(index))
            passed = _first_visible(complete, window) - holding.first
            for page in holding.pages[:passed]:
                pool.release(page)
            del holding.pages[:passed]
            holding.first += passed
        lease.complete_pages = complete

    def close(self, lease: Lease) -> None:
        for window, holding in lease.holdings.items():
            # Last pages first: a prefix is of no use without its start.
            for index in reversed(range(holding.first, holding.end)):
                page = holding.pages[index - holding.first]
                if self._keep_prefixes and index < lease.complete_pages:
                    self.pools[window].name(page, lease.name(index))
                self.pools[window].release(page)
        lease.holdings = {}
        self._free_slots.append(lease.slot)

    def _grow(self, lease: Lease, window: int | None, end: int) -> None:
        holding = lease.holdings[window]
        if end > holding.end:
            pages = [self.pools[window].take() for _ in range(end - holding.end)]
            self._write_table(window, lease.slot, holding.end, pages)
            holding.pages += pages
