"""The indexes that n-gram drafting keeps from one request to the next, in bounded memory.

A scope is a request's salt. It has an index of each of its conversations, and one of its replies.
Nothing is looked up outside its own scope, and the scope `None` keeps nothing.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leadout.config.caches import DRAFT_MEMORY_BYTES
from leadout.speculation.drafters.ngram_index import WINDOW, GramIndex
from leadout.speculation.drafters.ngram_votes import Habits

# For NumPy's temporaries, and for what the planner learns of each scope.
_OTHER_BYTES = 4 * 2**20
# The Python objects of an index.
_OBJECT_BYTES = 8192
# Of a scope's replies. The older half goes when there are more.
_MOST_REPLY_TOKENS = 2**18
# Prompts are compared at every so many tokens, and in full only just before they part. An edit
# that moves no token may thus leave the old text in the index, which can only cost a draft.
_STRIDE = 128
# A template may write the start of a reply otherwise once that is history.
_REPLY_OPENING = 16


@dataclass(eq=False)
class Text:
    scope: bytes | None
    index: GramIndex
    # One for all the texts of a scope.
    habits: Habits
    # Where its latest reply begins, or `None` if it is the scope's replies.
    prompt_length: int | None = None
    writer: weakref.ref[object] | None = None

    @property
    def is_idle(self) -> bool:
        return not self.writer or self.writer() is None


class TextMemory:
    """The least recently used go first. A text that is being written stays."""

    def __init__(self, size_bytes: int = DRAFT_MEMORY_BYTES - _OTHER_BYTES) -> None:
        self._size_bytes = size_bytes
        # Oldest first.
        self._texts: list[Text] = []
        self._replies: dict[bytes | None, Text] = {}

    def open(
        self, scope: bytes | None, head: Sequence[int], tokens: Sequence[int], writer: object
    ) -> Text | None:
        """A text that holds as much of `head` and then `tokens` as is known, and has room for all.

        It is `writer`'s until that dies or closes it. `None` if there is no room.
        """
        length = len(head) + len(tokens)
        own = [text for text in self._texts if scope is not None and text.scope == scope]
        shared, kin = _closest([t for t in own if t.prompt_length is not None], head, tokens)
        if kin and kin.is_idle and shared + _REPLY_OPENING >= (kin.prompt_length or 0):
            kin.index.truncate(shared)
            text = kin
            if not self.reserve(text, length):
                return None
        elif self._make_room(capacity := _roomy(length), kin):
            index = kin.index.copy(capacity, 0, shared) if kin else GramIndex(capacity)
            self._texts.append(text := Text(scope, index, own[0].habits if own else Habits()))
        else:
            return None
        text.prompt_length, text.writer = length, weakref.ref(writer)
        return text

    def reserve(self, text: Text, length: int) -> bool:
        """Whether its index, which may now be another, has room for so many tokens in all."""
        if length <= text.index.capacity:
            return True
        if has_room := self._make_room(capacity := _roomy(length), text):
            text.index = text.index.copy(capacity, 0, len(text.index))
        return has_room

    def close(self, text: Text) -> None:
        self._texts.remove(text)
        text.writer = None
        if text.scope is not None:
            self._texts.append(text)

    def replies(self, scope: bytes | None) -> GramIndex | None:
        return text.index if (text := self._replies.get(scope)) else None

    def add_reply(self, source: Text, tokens: Sequence[int], marks: bytes) -> None:
        scope, kept = source.scope, _MOST_REPLY_TOKENS // 2
        tokens, marks = tokens[-kept:], marks[-kept:]
        if not (text := self._replies.get(scope)):
            if scope is None or not self._make_room(capacity := _roomy(len(tokens)), None):
                return
            self._texts.append(text := Text(scope, GramIndex(capacity), source.habits))
            self._replies[scope] = text
        self.close(text)
        if (length := len(text.index)) + len(tokens) > _MOST_REPLY_TOKENS:
            if not self._make_room(_MOST_REPLY_TOKENS, text):
                return
            text.index = text.index.copy(_MOST_REPLY_TOKENS, max(length - kept, 0), length)
        if self.reserve(text, len(text.index) + len(tokens)):
            text.index.extend(tokens, marks)

    def _make_room(self, capacity: int, spared: Text | None) -> bool:
        """For a new index beside all that stay. Nothing goes unless that is enough."""
        over = _bytes(capacity) - self._size_bytes
        over += sum(_bytes(text.index.capacity) for text in self._texts)
        idle = [text for text in self._texts if text.is_idle and text is not spared]
        if over > sum(_bytes(text.index.capacity) for text in idle):
            return False
        for text in idle:
            # A cancelled request never closes its text.
            if over > 0 or text.scope is None:
                over -= _bytes(text.index.capacity)
                self._texts.remove(text)
                if text.prompt_length is None:
                    del self._replies[text.scope]
        return True


def _roomy(length: int) -> int:
    return length + length // 4 + 1024


def _bytes(capacity: int) -> int:
    return GramIndex.bytes_for(capacity) + Habits.BYTES + _OBJECT_BYTES


def _closest(
    texts: Sequence[Text], head: Sequence[int], tokens: Sequence[int]
) -> tuple[int, Text | None]:
    """The text that shares most of its beginning with `head` and then `tokens`, and how much."""
    samples = np.array(tokens[::_STRIDE] if texts else (), np.uint32)
    best: tuple[int, Text | None] = 0, None
    for text in texts:
        held = np.asarray(text.index.tokens[WINDOW : text.index.end])
        if _agreement(held, head) == len(head):
            held = held[len(head) :]
            start = max(_agreement(held[::_STRIDE], samples.data) - 2, 0) * _STRIDE
            shared = (
                len(head) + start + _agreement(held[start:], tokens[start : start + 2 * _STRIDE])
            )
            if shared and shared >= best[0]:
                best = shared, text
    return best


def _agreement(held: NDArray[np.uint32], tokens: Sequence[int]) -> int:
    length = min(len(held), len(tokens))
    return int(np.append(held[:length] != tokens[:length], True).argmax())
