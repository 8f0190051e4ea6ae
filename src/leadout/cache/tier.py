"""What the cache asks of a slower tier. Only the thread that runs the model calls it."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from leadout.backends.paging import CacheGroup


class Entry(NamedTuple):
    """A complete page of one group of layers."""

    group: CacheGroup
    place: int  # in its sequence, counted in pages
    name: bytes
    # Saved so, it gives way to all other pages, unless it is there already or is later used.
    is_spare: bool = False


class Tier(Protocol):
    @property
    def is_busy(self) -> bool:
        """Whether work is under way, which only calls of `advance` bring to its end."""

    def has(self, entry: Entry) -> bool:
        """It may still prove to be damaged, or be gone when it is read."""

    def save(self, pages: Sequence[tuple[Entry, int]]) -> int:
        """Copies out as many of the first pages as it has room for, and returns their number."""

    def refresh(self, entries: Sequence[Entry]) -> None:
        """Marks them as just used. `advance` later returns those that it lacks."""

    def start_restore(self, pages: Mapping[Entry, int]) -> None:
        """One restore runs at a time. The pages are its own until it ends or is cancelled."""

    def restore_result(self) -> Collection[Entry] | None:
        """`None` while it runs, and then the entries that could not be read."""

    def cancel_restore(self) -> None: ...

    def advance(self, *, wait: bool) -> Sequence[Entry]:
        """With `wait`, there is no other work, so it may block for some milliseconds."""

    def close(self) -> None: ...
