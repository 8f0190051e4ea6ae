"""Copy drafting: what followed the latest tokens when they last occurred will follow again."""

import bisect
import weakref
from collections.abc import Sequence

from leadout.speculation.draft import Draft, Stream
from leadout.speculation.grams import GRAM_SIZES, GramIndex
from leadout.speculation.stats import Source

# A token's evidence is the length of the match that it would extend, in classes from these on.
_MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 20, 32, 64)
# As measured on Granite's replies to a mix of editing, coding, data and prose prompts.
_PRIORS = (0.45, 0.55, 0.7, 0.78, 0.83, 0.93, 0.96, 0.98, 0.99)
_LONGEST = _MATCH_LENGTHS[-1]
_CLASSES = tuple(bisect.bisect_right(_MATCH_LENGTHS, n) - 1 for n in range(_LONGEST + 1))


class CopyIndex:
    """Finds an earlier occurrence of a growing text's end, at a cost that does not grow with it."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._grams = GramIndex(tokens)
        self._seen = len(tokens)
        self._source = 0
        self._length = 0

    def match(self, tokens: Sequence[int]) -> tuple[int, int]:
        """The position after the occurrence and the length of the match, which is 0 for none."""
        fresh, self._seen = tokens[self._seen :], len(tokens)
        self._grams.extend(tokens)
        # Staying with a match that still holds keeps the place in a file whose lines repeat.
        if self._length and tokens[self._source : self._source + len(fresh)] == fresh:
            self._source, self._length = self._source + len(fresh), self._length + len(fresh)
        else:
            self._length = 0
        if self._length < GRAM_SIZES[-1]:
            for source in self._grams.followers(tokens):
                if (length := _shared_ending(tokens, source)) > max(self._length, 1):
                    self._source, self._length = source, length
        return self._source, self._length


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
            self._indexes[stream] = CopyIndex(stream.tokens)
        source, length = self._indexes[stream].match(stream.tokens)
        if not length:
            return Draft(self.source, (), ())
        # A copy that catches up with the text's end goes on copying itself.
        period = stream.tokens[source : source + depth]
        tokens = [period[i % len(period)] for i in range(depth)]
        return Draft(
            self.source, tokens, [_CLASSES[min(length + i, _LONGEST)] for i in range(depth)]
        )
