"""Reading text that arrives in pieces, with parsers that are written as if it were whole.

A parser is a generator. It yields when the text so far cannot decide its next step, so its result
does not depend on where the pieces were cut.
"""

import functools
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
        # What is unread starts at an index, so that a long text is not copied at every step.
        self._text, self._start = "", 0
        self._token_tags = token_tags
        # Places count characters from the start of the reply.
        self._place = 0
        self._tokens_at: dict[int, str] = {}
        self.ended = False
        # Whether a limit ended the text, and not the model.
        self.cut_short = False
        self._record: list[str] | None = None
        # Where the last survey ended, and what it found.
        self._survey: tuple[int, object] = (0, None)

    @property
    def unread(self) -> str:
        return self._text[self._start :]

    @property
    def place(self) -> int:
        return self._place

    def add(self, text: str) -> None:
        self._text, self._start = self.unread + text, 0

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
        inner.add(self.take(len(tag)))
        reading = read(inner)
        while True:
            length, found = self._find((tag,), not self.ended)
            inner.add(self.take(length))
            if found or self.ended:
                inner.end(cut_short=bool(found) or self.cut_short)
            try:
                next(reading)
            except StopIteration as stop:
                self.put_back(inner.unread)
                return cast(T, stop.value)
            yield

    def ahead(self, reading: Reading[T]) -> Reading[T]:
        """The result of a reading, whose text stays unread."""
        outer, self._record = self._record, []
        result = yield from reading
        self.put_back(self.stop_recording())
        self._record = outer
        return result

    def survey(self, reading: Reading[T]) -> Reading[T]:
        """`ahead` for a reading that goes far. Its result serves all the text that it covered."""

        def measured() -> Reading[tuple[int, T]]:
            result = yield from reading
            return self._place, result

        if self._place >= self._survey[0]:
            self._survey = yield from self.ahead(measured())
        return cast(T, self._survey[1])

    def put_back(self, text: str) -> None:
        """`text` is the end of what has been taken."""
        if len(text) <= self._start:
            self._start -= len(text)
        else:
            self._text, self._start = text + self.unread, 0
        self._place -= len(text)
        excess = len(text)
        while self._record and excess > 0:
            last = self._record.pop()
            if (excess := excess - len(last)) < 0:
                self._record.append(last[:-excess])

    def end(self, *, cut_short: bool) -> None:
        self.ended, self.cut_short = True, cut_short

    @property
    def exhausted(self) -> bool:
        return self.ended and self._start == len(self._text)

    def start_recording(self) -> None:
        self._record = []

    def stop_recording(self) -> str:
        """The text taken since `start_recording`, for markup that turns out to be plain text."""
        record, self._record = self._record, None
        return "".join(record or ())

    def take(self, length: int) -> str:
        taken = self._text[self._start : self._start + length]
        self._start += len(taken)
        self._place += len(taken)
        if self._record is not None:
            self._record.append(taken)
        return taken

    def peek(self, *tags: str) -> Reading[str | None]:
        """The tag that comes next, if any. It stays unread."""
        while True:
            for tag in tags:
                if self._text.startswith(tag, self._start) and self._may_stand(tag, 0):
                    return tag
            if self.ended or not self._may_begin(tags, 0):
                return None
            yield

    def upcoming(self, length: int) -> Reading[str]:
        """The next characters, or fewer at the end. They stay unread."""
        while len(self._text) - self._start < length and not self.ended:
            yield
        return self._text[self._start : self._start + length]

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
            match = characters.match(self._text, self._start)
            pieces.append(self.take(len(match[0]) if match else 0))
            if self._start < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def until(self, tags: Sequence[str], sink: Sink, *, due: bool = False) -> Reading[str | None]:
        """Pass text on up to the first of `tags`, which stays unread; `None` if the text ends.

        `due` says that a tag must come, so that the start of one at a cut is dropped as markup.
        """
        while True:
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
        text, start = self._text, self._start
        whole, initial, longest = _patterns(tuple(tags))
        if not initial.search(text, start):
            return len(text) - start, None
        for match in whole.finditer(text, start):
            if self._may_stand(match[1], match.start() - start):
                return match.start() - start, match[1]
        if unfinished:
            for match in initial.finditer(text, max(start, len(text) - longest + 1)):
                if self._may_begin(tags, match.start() - start):
                    return match.start() - start, None
        return len(text) - start, None

    def _may_stand(self, tag: str, place: int) -> bool:
        return tag not in self._token_tags or self._tokens_at.get(self._place + place) == tag

    def _may_begin(self, tags: Sequence[str], place: int) -> bool:
        """Whether more text could make a tag of all that is unread from `place` on."""
        start = self._start + place
        return start == len(self._text) or any(
            tag.startswith(self._text[start : start + len(tag) + 1]) and self._may_stand(tag, place)
            for tag in tags
        )


@functools.cache
def _patterns(tags: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For the tags, which may overlap, and for their first characters; and the greatest length."""
    whole = "|".join(map(re.escape, tags))
    initial = "|".join(re.escape(tag[0]) for tag in tags) or "(?!)"
    return re.compile(f"(?=({whole}))"), re.compile(initial), max(map(len, tags), default=0)


def discard(text: str) -> None:
    """The sink for text that has no place in the reply."""
