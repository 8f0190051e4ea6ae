"""One request's share of the cache, and the names of its pages."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from leadout.backends.paging import PAGE_TOKENS, CacheGroup
from leadout.cache.eviction import Visit
from leadout.cache.tier import Entry

_SNAPSHOT_INTERVAL = 4096 // PAGE_TOKENS
# Of a long history's message ends only the first and last few are kept, or one cold prompt would
# evict the snapshots of every other conversation.
_FIRST_BRANCHES, _LAST_BRANCHES = 2, 4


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
    ) -> None:
        self.tokens = tokens
        # Whether it may start from others' pages, and whether others may from its own.
        self.reuse, self.keep = reuse, keep
        self.slot = 0
        self.holdings: dict[CacheGroup, Holding] = {}
        self.complete_pages = 0
        # Where the conversation's next turn would resume, if it leaves out some of this reply.
        self.ends = {point // PAGE_TOKENS for point in (*branch_points[-1:], len(tokens) - 1)}
        others = *branch_points[:_FIRST_BRANCHES], *branch_points[-_LAST_BRANCHES:]
        self.snapshots = self.ends | {point // PAGE_TOKENS for point in others}
        # Both are set when it is first opened. The second owns the snapshots before `ends`.
        self.visit: Visit | None = None
        self.spare = Visit()
        # So many of its tokens were once ready to be resumed from.
        self.once_cached_tokens = 0
        # So many of those that it reuses come from the disk, and these pages have yet to.
        self.restored_tokens = 0
        self.unrestored: dict[Entry, int] = {}
        # What the disk has said of a page. A request that waits is looked up in every round.
        self.on_disk: dict[Entry, bool] = {}
        self._names: list[bytes] = []
        # Hashed in a way of its own, so that no salt can pose as another's pages.
        self._root = hashlib.blake2b(salt, digest_size=16, person=b"salt").digest()

    @property
    def reusable_pages(self) -> int:
        """The last token is never reused, since its logits are needed."""
        return (len(self.tokens) - 1) // PAGE_TOKENS

    def name(self, index: int) -> bytes:
        while (count := len(self._names)) <= index:
            content = array("i", self.tokens[count * PAGE_TOKENS : (count + 1) * PAGE_TOKENS])
            before = self._names[-1] if count else self._root
            self._names.append(hashlib.blake2b(before + content.tobytes(), digest_size=16).digest())
        return self._names[index]

    def entry(self, group: CacheGroup, index: int) -> Entry:
        return Entry(group, index, self.name(index))

    def in_snapshot(self, index: int, group: CacheGroup) -> bool:
        return any(
            end % _SNAPSHOT_INTERVAL == 0 or end in self.snapshots
            for end in range(index + 1, index + 1 + group.snapshot_pages)
        )
