"""Copy drafting: what followed the latest tokens when they last occurred will follow again."""

import bisect
import weakref
from collections.abc import Sequence

from leadout.speculation.draft import Draft, Stream
from leadout.speculation.stats import Source

_GRAM_SIZES = (8, 4, 2)
# A token's evidence is the length of the match that it would extend, in classes from these on.
_MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 20, 32, 64)
_PRIORS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.92, 0.96)
_LONGEST = _MATCH_LENGTHS[-1]
_CLASSES = tuple(bisect.bisect_right(_MATCH_LENGTHS, n) - 1 for n in range(_LONGEST + 1))


class CopyIndex:
    """Finds an earlier occurrence of a growing text's end, at a cost that does not grow with it."""

    def __init__(self) -> None:
        # From the hash of a few tokens to the position after their latest occurrence.
        self._followers: dict[int, int] = {}
        self._seen = 0
        self._source = 0
        self._length = 0

    def match(self, tokens: Sequence[int]) -> tuple[int, int]:
        """The position after the occurrence and the length of the match, which is 0 for none."""
        fresh = tokens[self._seen :]
        # Staying with a match that still holds keeps the place in a file whose lines repeat.
        if self._length and tokens[self._source : self._source + len(fresh)] == fresh:
            self._source, self._length = self._source + len(fresh), self._length + len(fresh)
        else:
            self._length = 0
        self._extend(tokens)
        for size in _GRAM_SIZES:
            if self._length >= _GRAM_SIZES[0]:
                break
            source = self._followers.get(hash(tuple(tokens[-size:])))
            if source and (length := _shared_ending(tokens, source)) > max(self._length, 1):
                self._source, self._length = source, length
        return self._source, self._length

    def _extend(self, tokens: Sequence[int]) -> None:
        """Index the grams that have a follower, so that the text's end never finds itself."""
        end = len(tokens)
        for size in _GRAM_SIZES:
            if (first := max(self._seen, size)) < end:
                columns = (tokens[first - size + i : end - size + i] for i in range(size))
                grams = map(hash, zip(*columns, strict=True))
                self._followers.update(zip(grams, range(first, end), strict=True))
        self._seen = end


def _shared_ending(tokens: Sequence[int], source: int) -> int:
    length, most = 0, min(source, _LONGEST)
    while length < most and tokens[source - 1 - length] == tokens[-1 - length]:
        length += 1
    return length


class CopyDrafter:
    source: Source = "ngram"
    priors = _PRIORS

    def __init__(self) -> None:
        self._indexes = weakref.WeakKeyDictionary[Stream, CopyIndex]()

    def propose(self, streams: Sequence[Stream], depth: int) -> list[Draft]:
        return [self._propose(stream, depth) for stream in streams]

    def _propose(self, stream: Stream, depth: int) -> Draft:
        if stream not in self._indexes:
            self._indexes[stream] = CopyIndex()
        source, length = self._indexes[stream].match(stream.tokens)
        if not length:
            return Draft(self.source, (), ())
        # A copy that catches up with the text's end goes on copying itself.
        period = stream.tokens[source : source + depth]
        tokens = [period[i % len(period)] for i in range(depth)]
        return Draft(
            self.source, tokens, [_CLASSES[min(length + i, _LONGEST)] for i in range(depth)]
        )
