"""One request's share of the cache, and the names of its pages."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from leadout.backends.paging import PAGE_TOKENS, CacheGroup
from leadout.cache.eviction import Visit
from leadout.cache.snapshots import Snapshots, SparseSnapshots, is_needed, pages_at
from leadout.cache.tier import Entry


@dataclass
class Holding:
    """A request's consecutive pages in one group."""

    first: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class Lease:
    """`tokens` is the request's own growing list. Places in it are counted in whole pages."""

    def __init__(
        self,
        tokens: Sequence[int],
        branch_points: Sequence[int],
        reuse: bool,
        salt: bytes = b"",
        keep: bool = True,
        reasoning_end: int | None = None,
        *,
        is_recurrent: bool = False,
        lookahead: int = 0,
    ) -> None:
        """A page depends on `lookahead` tokens after its own, at most one."""
        self.tokens = tokens
        # Whether it may start from others' pages, and whether others may from its own.
        self.reuse, self.keep = reuse, keep
        self.slot = 0
        self.holdings: dict[CacheGroup, Holding] = {}
        self.complete_pages = 0
        points = [max(point - lookahead, 0) for point in branch_points]
        self.snapshots = (SparseSnapshots if is_recurrent else Snapshots)(
            tokens, points, reasoning_end
        )
        # By place, the recurrent layers' pages that it starts from or will fill.
        self.states: dict[int, int] = {}
        # Their table has been written up to this place.
        self.states_end = 0
        # The place of the snapshot that follows it, and that its next will supersede.
        self.latest_state: int | None = None
        # It is set when the lease is first opened.
        self.visit: Visit | None = None
        # These own the snapshots that are not the conversation's own resume points.
        self.shared, self.history, self.reply = Visit(), Visit(is_history=True), Visit()
        # So many of its tokens were once ready to be resumed from.
        self.once_cached_tokens = 0
        # Within a page after this token, it differs from a sequence in memory that goes on.
        self.parted_at: int | None = None
        # So many of those that it reuses come from the disk, and these pages have yet to.
        self.restored_tokens = 0
        self.unrestored: dict[Entry, int] = {}
        # What the disk has said of a page. A request that waits is looked up in every round.
        self.on_disk: dict[Entry, bool] = {}
        self._names: list[bytes] = []
        self._lookahead = lookahead
        # Hashed in a way of its own, so that no salt can pose as another's pages.
        self._root = hashlib.blake2b(salt, digest_size=16, person=b"salt").digest()

    @property
    def reusable_pages(self) -> int:
        """The last token is never reused, since its logits are needed."""
        return (len(self.tokens) - 1) // PAGE_TOKENS

    def name(self, index: int) -> bytes:
        while (count := len(self._names)) <= index:
            end = (count + 1) * PAGE_TOKENS + self._lookahead
            content = array("i", self.tokens[count * PAGE_TOKENS : end])
            before = self._names[-1] if count else self._root
            self._names.append(hashlib.blake2b(before + content.tobytes(), digest_size=16).digest())
        return self._names[index]

    def entry(self, group: CacheGroup, index: int) -> Entry:
        return Entry(group, index, self.name(index))

    def entries(self, group: CacheGroup, places: Iterable[int]) -> list[Entry]:
        """What it takes to resume at any of the places."""
        return [self.entry(group, index) for index in pages_at(group, places)]

    def owner(self, group: CacheGroup, index: int) -> Visit:
        """Of a page that it no longer needs itself."""
        assert self.visit
        for places, owner in (
            (self.snapshots.ends, self.visit),
            (self.snapshots.shared, self.shared),
            (self.snapshots.in_prompt, self.history),
            (self.snapshots.in_reply, self.reply),
        ):
            if is_needed(group, index, places):
                return owner
        return self.history
