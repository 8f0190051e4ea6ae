"""Complete pages on their way from memory to a slower tier.

No page is held for it, so a slow disk never takes room from a request. A page that is evicted
before its turn is simply not saved.
"""

import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import islice

from leadout.backends.paging import CacheGroup
from leadout.cache.pages import PagePool
from leadout.cache.tier import Entry, Tier

_PAGES_AT_ONCE = 512
# With a server's 30 seconds for its requests, this stays within a service manager's patience.
_DRAIN_SECONDS = 10


class WriteBack:
    def __init__(self, tier: Tier, pools: Mapping[CacheGroup, PagePool]) -> None:
        self.tier = tier
        self._pools = pools
        self._unsaved = OrderedDict[Entry, None]()
        self._used: dict[Entry, None] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._unsaved or self._used) or self.tier.is_busy

    def offer(self, entry: Entry) -> None:
        self._unsaved[entry] = None

    def note_used(self, entries: Iterable[Entry]) -> None:
        """A conversation that lives in memory must not age out of the tier from its start."""
        self._used |= dict.fromkeys(entries)

    def advance(self, *, wait: bool) -> None:
        while self._unsaved and self._save_some():
            pass
        if self._used:
            self.tier.refresh([entry for entry in self._used if entry not in self._unsaved])
            self._used = {}
        for entry in self.tier.advance(wait=wait):
            self.offer(entry)

    def close(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self.is_busy and time.monotonic() < deadline:
            self.advance(wait=True)
        self.tier.close()

    def _save_some(self) -> bool:
        """Whether the tier took all that it was given."""
        pages = []
        for entry in list(islice(self._unsaved, _PAGES_AT_ONCE)):
            if (page := self._pools[entry.group].find(entry.name)) is None:
                del self._unsaved[entry]
            else:
                pages.append((entry, page))
        taken = self.tier.save(pages)
        for entry, _ in pages[:taken]:
            del self._unsaved[entry]
        return taken == len(pages)
