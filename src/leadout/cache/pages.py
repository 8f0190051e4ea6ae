"""The pages of one group of layers: in use, kept for reuse, or free."""

from collections import OrderedDict


class PagePool:
    """A page that has a name is kept after its last user, until the room is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        # A stack, so that memory which has been touched is used again before any that has not.
        self._free = list(reversed(range(size)))
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self._idle = OrderedDict[int, None]()  # least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def find(self, name: bytes) -> int | None:
        return self._by_name.get(name)

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def take(self) -> int:
        """There must be one available."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_name[self._names.pop(page)]
        self._users[page] = 1
        return page

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] += 1

    def name(self, page: int, name: bytes) -> None:
        """Offer a complete page for reuse. Where another holds the same, that one stays."""
        twin = self._by_name.setdefault(name, page)
        self._names[twin] = name
        if twin in self._idle:
            self._idle.move_to_end(twin)

    def release(self, page: int) -> None:
        assert self._users[page] > 0
        self._users[page] -= 1
        if self._users[page] == 0:
            if page in self._names:
                self._idle[page] = None
            else:
                self._free.append(page)
