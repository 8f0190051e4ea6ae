"""The pages of one group of layers: in use, kept for reuse, or free."""

from collections import Counter, OrderedDict

from leadout.cache.eviction import EvictionPolicy, Visit


class PagePool:
    """A page that has a name is kept after its last user, until the room is needed."""

    def __init__(self, size: int, policy: EvictionPolicy) -> None:
        self.size = size
        self._policy = policy
        # One for each page that has ever been taken.
        self._users: list[int] = []
        # Memory that has been touched is used again before any that has not.
        self._free: list[int] = []
        self._by_name: dict[bytes, int] = {}
        # Each page's name, and that of the page without which it is of no use.
        self._names: dict[int, tuple[bytes, bytes | None]] = {}
        self._dependants = Counter[bytes]()
        # In the order of their release.
        self._idle: dict[Visit, OrderedDict[int, None]] = {}
        self._owners: dict[int, Visit] = {}

    @property
    def available(self) -> int:
        return self._unnamed + len(self._owners)

    def find(self, name: bytes) -> int | None:
        return self._by_name.get(name)

    def is_continued(self, name: bytes) -> bool:
        return name in self._dependants

    def is_idle(self, page: int) -> bool:
        return page in self._owners

    def take(self, count: int) -> list[int]:
        assert count <= self.available
        while self._unnamed < count:
            # Only where two requests computed one prefix can a running one's pages block them all.
            if not self._evict(count, keep_prefixes_whole=True):
                self._evict(count, keep_prefixes_whole=False)
        pages = [self._free.pop() for _ in range(min(count, len(self._free)))]
        for page in pages:
            self._users[page] = 1
        fresh = range(len(self._users), len(self._users) + count - len(pages))
        self._users += [1] * len(fresh)
        return [*pages, *fresh]

    def share(self, page: int) -> None:
        self._wake(page)
        self._users[page] += 1

    def name(self, page: int, name: bytes, parent: bytes | None) -> None:
        """Offer a complete page for reuse. It replaces an idle twin, but not one in use."""
        if (twin := self.find(name)) is not None and self.is_idle(twin):
            self._forget(twin)
        if name not in self._by_name:
            self._by_name[name], self._names[page] = page, (name, parent)
            if parent:
                self._dependants[parent] += 1

    def release(self, page: int, owner: Visit) -> None:
        assert self._users[page] > 0
        self._users[page] -= 1
        if self._users[page] == 0:
            if page in self._names:
                self._idle.setdefault(owner, OrderedDict())[page] = None
                self._owners[page] = owner
            else:
                self._free.append(page)

    def hand_over(self, name: bytes, owner: Visit) -> None:
        """If that page is kept, it counts as just released."""
        if (page := self.find(name)) is not None and self.is_idle(page):
            self.share(page)
            self.release(page, owner)

    def discard(self, name: bytes, owner: Visit) -> None:
        """Free that page, if it is kept for this owner."""
        if (page := self.find(name)) is not None and self._owners.get(page) is owner:
            self._forget(page)

    @property
    def _unnamed(self) -> int:
        return len(self._free) + self.size - len(self._users)

    def _evict(self, wanted: int, *, keep_prefixes_whole: bool) -> bool:
        """Whether it freed any. A system prompt stays as long as a conversation under it does."""
        before = self._unnamed
        for visit in self._policy.victims(list(self._idle)):
            pages = self._idle.get(visit)
            while pages and self._unnamed < wanted:
                page = next(iter(pages))
                if keep_prefixes_whole and self._names[page][0] in self._dependants:
                    break
                self._forget(page)
            if self._unnamed >= wanted:
                break
        return self._unnamed > before

    def _forget(self, page: int) -> None:
        self._wake(page)
        name, parent = self._names.pop(page)
        del self._by_name[name]
        if parent:
            self._dependants[parent] -= 1
            if not self._dependants[parent]:
                del self._dependants[parent]
        self._free.append(page)

    def _wake(self, page: int) -> None:
        if owner := self._owners.pop(page, None):
            del self._idle[owner][page]
            if not self._idle[owner]:
                del self._idle[owner]
