"""Where the last few tokens of a text occurred before: hash chains, as in a compressor."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Each size of gram, and how many of its latest twins a search finds. More foresee no better.
TWINS = {1: 2, 2: 3, 4: 3, 8: 2}
# Matches are measured up to this length.
WINDOW = 32
# No token. It stands before a text, after it, and between the pieces of one.
GAP = 2**32 - 1

# A search leaves a chain after this many other grams.
_MOST_STRANGERS = 8
# The buckets grow with the text up to here, so a longer text is never indexed again.
_MOST_BUCKET_BITS = 17
_MULTIPLIER, _WORD = 0x9E3779B97F4A7C15, 2**64 - 1
_LONGEST_GRAM = max(TWINS)
# Fewer tokens are quicker to add without NumPy. More go in pieces, which bounds its temporaries.
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 40, 2**14


class Ending:
    """The last `WINDOW` tokens before `end`, ready to be searched for."""

    def __init__(self, tokens: Sequence[int], end: int) -> None:
        self.last = tokens[end - 1]
        self.hashes = _hashes(tokens, end)
        self._bits = int.from_bytes(array("I", tokens[end - WINDOW : end]), "little")

    def compare(self, tokens: memoryview, end: int) -> tuple[int, int]:
        """The length of the match before `end`, and the differing bits of 9 tokens before that."""
        difference = int.from_bytes(tokens[end - WINDOW : end], "little") ^ self._bits
        unmatched = (difference.bit_length() + 31) // 32
        return WINDOW - unmatched, (difference >> 32 * max(unmatched - 9, 0)).bit_count()


class GramIndex:
    """A text that grows and shrinks at its end, at a cost that does not depend on its length.

    Its positions run from `WINDOW` to `end`. Each has a token, a mark of its user's choosing, and
    for each size of gram a link to the last position whose preceding gram is in the same bucket.
    Single items go through memory views, which are several times quicker than NumPy for that.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.end = WINDOW
        self._shift = 64 - _bucket_bits(capacity)
        self._heads = np.zeros((len(TWINS), 2 ** _bucket_bits(capacity)), np.uint32)
        self._tokens = np.full(WINDOW + capacity + 1, GAP, np.uint32)
        self._marks = np.zeros(len(self._tokens), np.uint8)
        self._links = np.zeros((len(TWINS), len(self._tokens)), np.uint32)
        self.tokens, self.marks = self._tokens.data, self._marks.data
        self._chains = [(h.data, c.data) for h, c in zip(self._heads, self._links, strict=True)]

    @staticmethod
    def bytes_for(capacity: int) -> int:
        positions, buckets = WINDOW + capacity + 1, 1 << _bucket_bits(capacity)
        return 5 * positions + 4 * len(TWINS) * (positions + buckets)

    def __len__(self) -> int:
        return self.end - WINDOW

    def extend(self, tokens: Sequence[int], marks: bytes) -> None:
        start, self.end = self.end, self.end + len(tokens)
        assert len(self) <= self.capacity
        self.marks[start : self.end] = marks
        if len(tokens) >= _FEWEST_AT_ONCE:
            self._tokens[start : self.end] = tokens
            for first in range(start, self.end, _MOST_AT_ONCE):
                self._link(first, min(first + _MOST_AT_ONCE, self.end))
            return
        text, shift = self.tokens, self._shift
        for position, token in enumerate(tokens, start):
            text[position] = token
            for (heads, links), value in zip(self._chains, _hashes(text, position), strict=True):
                links[position], heads[value >> shift] = heads[value >> shift], position

    def truncate(self, length: int) -> None:
        self._unlink(self._heads, end := WINDOW + length)
        self._tokens[end : self.end] = GAP
        self.end = end

    def copy(self, capacity: int, start: int, stop: int) -> "GramIndex":
        """Of the tokens from `start` to `stop`, counted from 0."""
        twin, first, end = GramIndex(capacity), WINDOW + start, WINDOW + stop
        if start or twin._shift != self._shift or 4 * stop < len(self):
            twin.extend(self.tokens[first:end], bytes(self.marks[first:end]))
            return twin
        twin.end, twin._heads[:] = end, self._heads
        twin._tokens[:end], twin._marks[:end] = self._tokens[:end], self._marks[:end]
        twin._links[:, :end] = self._links[:, :end]
        self._unlink(twin._heads, end)
        return twin

    def matches(self, ending: Ending) -> dict[int, tuple[int, int]]:
        """The positions after the latest twins of each gram of `ending`, and how they compare."""
        found: dict[int, tuple[int, int]] = {}
        searches = zip(self._chains, ending.hashes, TWINS.items(), strict=True)
        for (heads, links), value, (size, wanted) in searches:
            position, twins, strangers = heads[value >> self._shift], 0, 0
            while position and twins < wanted and strangers < _MOST_STRANGERS:
                match = found.get(position) or ending.compare(self.tokens, position)
                if match[0] >= size:
                    found[position] = match
                    twins += 1
                else:
                    strangers += 1
                position = links[position]
            if not (twins or position):
                break  # a longer gram ends in this one
        return found

    def _buckets(self, start: int, end: int) -> list[NDArray[np.uint64]]:
        """As `_hashes`, for a range of positions."""
        buckets, value = [], np.zeros(end - start, np.uint64)
        for size in range(1, _LONGEST_GRAM + 1):
            value = (value + self._tokens[start - size : end - size]) * np.uint64(_MULTIPLIER)
            if size in TWINS:
                buckets.append(value >> np.uint64(self._shift))
        return buckets

    def _link(self, start: int, end: int) -> None:
        """Put these positions at the front of their buckets' chains."""
        numbers = np.arange(start, end, dtype=np.uint64)
        sizes = zip(self._heads, self._links, self._buckets(start, end), strict=True)
        for heads, links, unsorted in sizes:
            entries = np.sort(unsorted << np.uint64(32) | numbers)
            buckets, positions = entries >> np.uint64(32), entries.astype(np.uint32)
            is_first = np.append(True, buckets[1:] != buckets[:-1])
            is_last = np.roll(is_first, -1)
            links[positions] = np.where(is_first, heads[buckets], np.roll(positions, 1))
            heads[buckets[is_last]] = positions[is_last]

    def _unlink(self, all_heads: NDArray[np.uint32], start: int) -> None:
        """In each bucket, just one of the positions from `start` on links to one before `start`."""
        for first in range(start, self.end, _MOST_AT_ONCE):
            end = min(first + _MOST_AT_ONCE, self.end)
            sizes = zip(
                all_heads, self._links[:, first:end], self._buckets(first, end), strict=True
            )
            for heads, links, buckets in sizes:
                heads[buckets[links < start]] = links[links < start]


def _bucket_bits(capacity: int) -> int:
    return min(capacity.bit_length(), _MOST_BUCKET_BITS)


def _hashes(tokens: Sequence[int], end: int) -> list[int]:
    """Of the grams that end before `end`, shortest first."""
    hashes, value = [], 0
    for size in range(1, _LONGEST_GRAM + 1):
        value = (value + tokens[end - size]) * _MULTIPLIER & _WORD
        if size in TWINS:
            hashes.append(value)
    return hashes
