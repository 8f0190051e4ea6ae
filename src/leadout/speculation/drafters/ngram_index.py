"""Where the last few tokens of a text occurred before."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

GRAM_SIZES = (2, 4, 8)

_MULTIPLIER = 0x9E3779B97F4A7C15
_WORD = 2**64 - 1
# An entry is the top of a gram's hash above the position that follows the gram.
_POSITION_MASK = 2**26 - 1


class GramIndex:
    """Only grams that have a follower are indexed, so the text's end never finds itself.

    The prompt goes into one sorted array, which takes milliseconds for 100,000 tokens while other
    streams wait. The reply, which comes a few tokens at a time, goes into a dictionary.
    """

    def __init__(self, prompt: Sequence[int]) -> None:
        tokens = np.array(prompt, np.uint64)
        hashes, entries = np.zeros(len(tokens), np.uint64), []
        for size in range(1, GRAM_SIZES[-1] + 1):
            # `hashes[i]` is of the gram that ends before position i + size.
            hashes = (hashes[1:] + tokens[:-size] + np.uint64(1)) * np.uint64(_MULTIPLIER)
            if size in GRAM_SIZES:
                positions = np.arange(size, len(tokens), dtype=np.uint64)
                entries.append(
                    (hashes | np.uint64(_POSITION_MASK)) - np.uint64(_POSITION_MASK) + positions
                )
        # A round leaves the processor's caches cold, and then `bisect` is quicker than NumPy.
        self._entries = np.sort(np.concatenate(entries)).data
        self._recent: dict[int, int] = {}
        self._length = len(prompt)

    def extend(self, tokens: Sequence[int]) -> None:
        for position in range(self._length, len(tokens)):
            for key in _keys(tokens, position):
                self._recent[key] = position
        self._length = len(tokens)

    def followers(self, tokens: Sequence[int]) -> Iterator[int]:
        """For each gram that ends the text, longest first, the position after its latest twin.

        Hashes can collide, so the caller checks the tokens.
        """
        for key in reversed(_keys(tokens, len(tokens))):
            if key in self._recent:
                yield self._recent[key]
            elif index := bisect.bisect_left(self._entries, key):
                entry = self._entries[index - 1]
                if entry | _POSITION_MASK == key:
                    yield entry & _POSITION_MASK


def _keys(tokens: Sequence[int], end: int) -> list[int]:
    """Of the grams that end before `end`, shortest first: the largest entry that each can have."""
    keys, value = [], 0
    for size in range(1, min(GRAM_SIZES[-1], end) + 1):
        value = (value + tokens[end - size] + 1) * _MULTIPLIER & _WORD
        if size in GRAM_SIZES:
            keys.append(value | _POSITION_MASK)
    return keys
