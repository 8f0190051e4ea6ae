"""The disk tier under tensor parallelism. Each rank keeps its own heads, and rank 0 decides.

Its orders reach a rank in line with the passes, so every rank copies a page at the same point.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from leadout.cache.disk.tier import DiskTier
from leadout.cache.tier import Entry, Tier
from leadout.distributed.leader import Team
from leadout.distributed.link import Message

_POLL_SECONDS = 0.002
# A rank whose disk lags holds up the passes for this long, and then leaves pages out.
_PATIENCE_SECONDS = 2
_DRAIN_SECONDS = 3


class TeamTier:
    """A `Tier` that has a page only if every rank could read its part."""

    def __init__(self, own: Tier, team: Team) -> None:
        self._own = own
        self._team = team
        self._restores = 0
        self._pages: Collection[Entry] = ()
        # By rank, what it could not read in the present restore.
        self._reports: dict[int, list[Entry]] = {}

    @property
    def is_busy(self) -> bool:
        return self._own.is_busy or bool(self._pages)

    def has(self, entry: Entry) -> bool:
        return self._own.has(entry)

    def save(self, pages: Sequence[tuple[Entry, int]]) -> int:
        if taken := self._own.save(pages):
            self._team.tell_all({"save": _encode_pages(pages[:taken])})
        return taken

    def refresh(self, entries: Sequence[Entry]) -> None:
        self._own.refresh(entries)
        self._team.tell_all({"refresh": _encode(entries)})

    def discard(self, entries: Collection[Entry]) -> None:
        self._own.discard(entries)
        self._team.tell_all({"discard": _encode(entries)})

    def start_restore(self, pages: Mapping[Entry, int]) -> None:
        self._restores, self._pages, self._reports = self._restores + 1, set(pages), {}
        self._own.start_restore(pages)
        self._team.tell_all({"restore": _encode_pages(pages.items()), "number": self._restores})

    def restore_result(self) -> Collection[Entry] | None:
        for rank, report in self._team.news():
            if report.get("number") == self._restores:
                self._reports[rank] = _decode(report["unreadable"])
        own, pages = self._own.restore_result(), self._pages
        if own is None or not (self._team.failure or len(self._reports) == self._team.followers):
            return None
        self._pages = ()
        return pages if self._team.failure else set(own).union(*self._reports.values())

    def cancel_restore(self) -> None:
        self._pages = ()
        self._own.cancel_restore()
        self._team.tell_all({"cancel_restore": True})

    def advance(self, *, wait: bool) -> Sequence[Entry]:
        if wait and not self._own.is_busy:
            time.sleep(_POLL_SECONDS)
        return self._own.advance(wait=wait)

    def close(self) -> None:
        self._own.close()
        self._team.tell_all({"drain": True})
        drained, deadline = 0, time.monotonic() + _DRAIN_SECONDS
        while drained < self._team.followers and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            drained += sum("drained" in report or not report for _, report in self._team.news())


class FollowingTier:
    """Another rank's side of a `TeamTier`."""

    def __init__(self, own: DiskTier, send: Callable[[Message], None]) -> None:
        self.own = own
        self._send = send
        self._restore: int | None = None

    def obey(self, order: Message) -> None:
        match order:
            case {"save": encoded}:
                pages, deadline = self._own_pages(encoded), time.monotonic() + _PATIENCE_SECONDS
                while (pages := pages[self.own.save(pages) :]) and time.monotonic() < deadline:
                    self.own.advance(wait=True)
            case {"refresh": encoded}:
                self.own.refresh(_decode(encoded))
            case {"discard": encoded}:
                self.own.discard(_decode(encoded))
            case {"restore": encoded, "number": number}:
                self._restore = number
                self.own.start_restore(dict(self._own_pages(encoded)))
            case {"cancel_restore": _}:
                self._restore = None
                self.own.cancel_restore()
            case {"drain": _}:
                while self.own.is_busy:
                    self.own.advance(wait=True)
                self._send({"drained": True})

    def advance(self) -> None:
        self.own.advance(wait=False)
        if self._restore and (unreadable := self.own.restore_result()) is not None:
            self._send({"number": self._restore, "unreadable": _encode(unreadable)})
            self._restore = None

    def _own_pages(self, encoded: Sequence[Any]) -> list[tuple[Entry, int]]:
        """A window that only the drafter has is rank 0's alone."""
        pages = zip(_decode(encoded[0]), encoded[1], strict=True)
        return [(entry, page) for entry, page in pages if entry.window in self.own.windows]


def _encode(entries: Iterable[Entry]) -> list[tuple[int | None, int, str]]:
    return [(window, place, name.hex()) for window, place, name in entries]


def _decode(encoded: Iterable[Sequence[Any]]) -> list[Entry]:
    return [Entry(window, place, bytes.fromhex(name)) for window, place, name in encoded]


def _encode_pages(pages: Collection[tuple[Entry, int]]) -> tuple[object, list[int]]:
    return _encode(entry for entry, _ in pages), [page for _, page in pages]
