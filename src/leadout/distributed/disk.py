"""The disk tier under tensor parallelism. Each rank keeps its own heads, and rank 0 decides.

Its orders reach a rank in line with the passes, so every rank copies a page at the same point.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from leadout.backends.paging import CacheGroup
from leadout.cache.disk.tier import DiskTier
from leadout.cache.tier import Entry, Tier
from leadout.distributed.leader import Team
from leadout.distributed.link import Message

_POLL_SECONDS = 0.002
# A rank whose disk lags holds up the passes for this long, and then leaves pages out until it has
# caught up. The refresh at the end of their request finds them missing.
_PATIENCE_SECONDS = 2


class TeamTier:
    """A `Tier` that has a page only if every rank can read its part."""

    def __init__(self, own: Tier, team: Team) -> None:
        self._own = own
        self._team = team
        self._orders = 0
        # By rank, how many orders it had carried out when it last had nothing to do.
        self._settled = dict.fromkeys(range(1, team.followers + 1), 0)
        # The present restore: its order's number, its pages, and what each rank could not read.
        self._restore = 0
        self._pages: Collection[Entry] = ()
        self._unreadable: dict[int, list[Entry]] = {}

    @property
    def is_busy(self) -> bool:
        others_work = min(self._settled.values()) < self._orders and not self._team.failure
        return self._own.is_busy or others_work

    def has(self, entry: Entry) -> bool:
        return self._own.has(entry)

    def save(self, pages: Sequence[tuple[Entry, int]]) -> int:
        # On a GPU a pass that has lost a rank still ends, and leaves wrong pages.
        if self._team.failure:
            return len(pages)
        if taken := self._own.save(pages):
            self._order(save=_encode_pages(pages[:taken]))
        return taken

    def refresh(self, entries: Sequence[Entry]) -> None:
        self._own.refresh(entries)
        self._order(refresh=_encode(entries))

    def start_restore(self, pages: Mapping[Entry, int]) -> None:
        self._own.start_restore(pages)
        self._order(restore=_encode_pages(pages.items()))
        self._restore, self._pages, self._unreadable = self._orders, set(pages), {}

    def restore_result(self) -> Collection[Entry] | None:
        if (own := self._own.restore_result()) is None:
            return None
        if self._team.failure:
            return self._pages
        all_have_read = len(self._unreadable) == self._team.followers
        return set(own).union(*self._unreadable.values()) if all_have_read else None

    def cancel_restore(self) -> None:
        self._own.cancel_restore()
        self._order(cancel_restore=True)

    def advance(self, *, wait: bool) -> Sequence[Entry]:
        if wait and not self._own.is_busy:
            time.sleep(_POLL_SECONDS)
        missing = list(self._own.advance(wait=wait))
        for rank, report in self._team.news():
            match report:
                case {"missing": encoded}:
                    missing += _decode(encoded)
                case {"unreadable": encoded, "restore": number} if number == self._restore:
                    self._unreadable[rank] = _decode(encoded)
                case {"settled": number}:
                    self._settled[rank] = number
        return missing

    def close(self) -> None:
        self._own.close()

    def _order(self, **order: object) -> None:
        self._orders += 1
        self._team.tell_all(order)


class FollowingTier:
    """Another rank's side of a `TeamTier`."""

    def __init__(self, own: DiskTier, send: Callable[[Message], None]) -> None:
        self.own = own
        self._send = send
        self._orders = self._settled = 0
        self._restore: int | None = None
        self._lags = False

    def obey(self, order: Message) -> None:
        self._orders += 1
        match order:
            case {"save": encoded}:
                self._save(self._own_pages(encoded))
            case {"refresh": encoded}:
                self.own.refresh([e for e in _decode(encoded) if e.group in self.own.groups])
            case {"restore": encoded}:
                self._restore = self._orders
                self.own.start_restore(dict(self._own_pages(encoded)))
            case {"cancel_restore": _}:
                self._restore = None
                self.own.cancel_restore()

    def advance(self, *, wait: bool = False) -> None:
        if missing := self.own.advance(wait=wait):
            self._send({"missing": _encode(missing)})
        if self._restore and (unreadable := self.own.restore_result()) is not None:
            self._send({"restore": self._restore, "unreadable": _encode(unreadable)})
            self._restore = None
        if not self.own.is_busy and self._settled < self._orders:
            self._settled, self._lags = self._orders, False
            self._send({"settled": self._settled})

    def _save(self, pages: Sequence[tuple[Entry, int]]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (pages := pages[self.own.save(pages) :]) and not self._lags:
            self._lags = time.monotonic() > deadline
            self.advance(wait=True)

    def _own_pages(self, encoded: Sequence[Any]) -> list[tuple[Entry, int]]:
        """A group that only the drafter has is rank 0's alone."""
        pages = zip(_decode(encoded[0]), encoded[1], strict=True)
        return [(entry, page) for entry, page in pages if entry.group in self.own.groups]


def _encode(entries: Iterable[Entry]) -> list[tuple[CacheGroup, int, str, bool]]:
    return [(group, place, name.hex(), is_spare) for group, place, name, is_spare in entries]


def _decode(encoded: Iterable[Sequence[Any]]) -> list[Entry]:
    return [
        Entry(CacheGroup(*group), place, bytes.fromhex(name), is_spare)
        for group, place, name, is_spare in encoded
    ]


def _encode_pages(pages: Collection[tuple[Entry, int]]) -> tuple[object, list[int]]:
    return _encode(entry for entry, _ in pages), [page for _, page in pages]
