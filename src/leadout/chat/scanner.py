"""Reading text that arrives in pieces, with parsers that are written as if it were whole.

A parser is a generator. It yields when the text so far cannot decide its next step, so its result
does not depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Collection, Generator, Sequence
from typing import TypeAlias, TypeVar, cast

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    """A tag among `token_tags` is markup only where its token stood, and not where it is spelt."""

    def __init__(self, token_tags: Collection[str] = ()) -> None:
        self.unread = ""
        self._token_tags = token_tags
        # Places count characters from the start of the reply.
        self._place = 0
        self._tokens_at: dict[int, str] = {}
        self.ended = False
        # Whether a limit ended the text, and not the model.
        self.cut_short = False
        self._record: list[str] | None = None

    def note_token(self, tag: str, held: int) -> None:
        """A tag's token ends `held` characters beyond the text so far."""
        self._tokens_at[self._place + len(self.unread) + held - len(tag)] = tag

    def branch(self) -> "Scanner":
        """A scanner for the text that this one takes from here on."""
        other = Scanner(self._token_tags)
        other._place, other._tokens_at = self._place, self._tokens_at
        return other

    def within(self, tag: str, read: Callable[["Scanner"], Reading[T]]) -> Reading[T]:
        """Read from `tag`, which is at hand, as if a limit fell where it next stands."""
        inner = self.branch()
        inner.unread = self.take(len(tag))
        reading = read(inner)
        while True:
            length, found = self._find((tag,), not self.ended)
            inner.unread += self.take(length)
            if found or self.ended:
                inner.end(cut_short=bool(found) or self.cut_short)
            try:
                next(reading)
            except StopIteration as stop:
                self.put_back(inner.unread)
                return cast(T, stop.value)
            yield

    def put_back(self, text: str) -> None:
        """`text` is the end of what has been taken."""
        self.unread, self._place = text + self.unread, self._place - len(text)
        excess = len(text)
        while self._record and excess > 0:
            last = self._record.pop()
            if (excess := excess - len(last)) < 0:
                self._record.append(last[:-excess])

    def end(self, *, cut_short: bool) -> None:
        self.ended, self.cut_short = True, cut_short

    @property
    def exhausted(self) -> bool:
        return self.ended and not self.unread

    def start_recording(self) -> None:
        self._record = []

    def stop_recording(self) -> str:
        """The text taken since `start_recording`, for markup that turns out to be plain text."""
        record, self._record = self._record, None
        return "".join(record or ())

    def take(self, length: int) -> str:
        taken, self.unread = self.unread[:length], self.unread[length:]
        self._place += len(taken)
        if self._record is not None:
            self._record.append(taken)
        return taken

    def peek(self, *tags: str) -> Reading[str | None]:
        """The tag that comes next, if any. It stays unread."""
        while True:
            for tag in tags:
                if self.unread.startswith(tag) and self._may_stand(tag, 0):
                    return tag
            if self.ended or not self._may_begin(tags, 0):
                return None
            yield

    def accept(self, *tags: str) -> Reading[str | None]:
        """Take the tag that comes next, if any."""
        if tag := (yield from self.peek(*tags)):
            self.take(len(tag))
        return tag

    def expect(self, *tags: str) -> Reading[str | None]:
        """`accept` inside markup, where white space and a tag that the end cut off are dropped."""
        yield from self.space()
        tag = yield from self.accept(*tags)
        if not tag and self.cut_short and self._may_begin(tags, 0):
            self.take(len(self.unread))
        return tag

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Take the longest run of a character class, which is given as `[...]*`."""
        pieces = []
        while True:
            match = characters.match(self.unread)
            pieces.append(self.take(match.end() if match else 0))
            if self.unread or self.ended:
                return "".join(pieces)
            yield

    def peek_after(self, tag: str, characters: re.Pattern[str]) -> Reading[str | None]:
        """The span that follows `tag`, if that comes next. Both stay unread."""
        if not (yield from self.accept(tag)):
            return None
        text = yield from self.span(characters)
        self.put_back(tag + text)
        return text

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def until(self, tags: Sequence[str], sink: Sink, *, due: bool = False) -> Reading[str | None]:
        """Pass text on up to the first of `tags`, which stays unread; `None` if the text ends.

        `due` says that a tag must come, so that the start of one at a cut is dropped as markup.
        """
        initials = {tag[0] for tag in tags}
        while True:
            text = self.unread
            if initials.isdisjoint(text):
                length, found = len(text), None
            else:
                length, found = self._find(tags, not self.ended or (due and self.cut_short))
            if length:
                sink(self.take(length))
            if found:
                return found
            if self.ended:
                self.take(len(self.unread))
                return None
            yield

    def _find(self, tags: Sequence[str], unfinished: bool) -> tuple[int, str | None]:
        """The first tag and its place, or else the length of the text that can begin none."""
        text = self.unread
        if places := [(place, tag) for tag in tags if (place := self._first(tag)) >= 0]:
            return min(places)
        if unfinished:
            for place in range(max(0, len(text) - max(map(len, tags)) + 1), len(text)):
                if self._may_begin(tags, place):
                    return place, None
        return len(text), None

    def _first(self, tag: str) -> int:
        place = self.unread.find(tag)
        while place >= 0 and not self._may_stand(tag, place):
            place = self.unread.find(tag, place + 1)
        return place

    def _may_stand(self, tag: str, place: int) -> bool:
        return tag not in self._token_tags or self._tokens_at.get(self._place + place) == tag

    def _may_begin(self, tags: Sequence[str], place: int) -> bool:
        """Whether more text could make a tag of all that is unread from `place` on."""
        rest = self.unread[place:]
        return not rest or any(tag.startswith(rest) and self._may_stand(tag, place) for tag in tags)


def discard(text: str) -> None:
    """The sink for text that has no place in the reply."""
