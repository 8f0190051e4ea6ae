"""N-gram drafting: what followed the latest tokens when they last occurred will follow again."""

import bisect
import weakref
from collections.abc import Sequence

from leadout.speculation.drafters.interface import Draft, Stream
from leadout.speculation.drafters.ngram_index import GRAM_SIZES, GramIndex
from leadout.speculation.stats import Source

# A token's evidence is its original's history, and the length of the match that it would extend.
# In a list of records, the keys were foreseen by a copy and will be again; the values broke one.
_IN_PROMPT, _FRESH, _FORESEEN, _BROKE_A_COPY = range(4)
# Lengths are in classes from these on.
_MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 20, 32, 64)
_LONGEST = _MATCH_LENGTHS[-1]
_CLASSES = tuple(bisect.bisect_right(_MATCH_LENGTHS, n) - 1 for n in range(_LONGEST + 1))
# By history and length, smoothed from Granite's replies to editing, coding, data and prose prompts.
_MATCH_PRIORS = (
    (0.42, 0.51, 0.7, 0.74, 0.84, 0.91, 0.97, 0.99, 0.99),
    (0.44, 0.54, 0.6, 0.68, 0.72, 0.88, 0.95, 0.98, 0.99),
    (0.7, 0.72, 0.85, 0.85, 0.9, 0.92, 0.97, 0.99, 0.99),
    (0.24, 0.24, 0.43, 0.55, 0.6, 0.65, 0.85, 0.95, 0.99),
)
# Two more classes: the token after a change to a long copy, and a change that is made again.
_PRIORS = (*(prior for by_length in _MATCH_PRIORS for prior in by_length), 0.3, 0.8)
_AFTER_CHANGE, _REPLACED = len(_PRIORS) - 2, len(_PRIORS) - 1
_LONG = GRAM_SIZES[-1]


class Copier:
    """Follows one text's copy of its own past, at a cost that does not grow with the text.

    It stays with a match for as long as that holds, which keeps its place in a file whose lines
    repeat. Where a long copy differs in one token and then goes on, as in a renaming, it expects
    the same replacement again.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._grams = GramIndex(tokens)
        # One for each token that has been seen.
        self._histories = bytearray([_IN_PROMPT]) * len(tokens)
        # The position that would be copied next, and how many tokens before it have matched.
        self._source = 0
        self._length = 0
        # The token that has just broken a long match, after the one that it stands in place of.
        self._change: tuple[int, int] | None = None
        self._replacements: dict[int, int] = {}

    def draft(self, tokens: Sequence[int], depth: int) -> Draft:
        for token in tokens[len(self._histories) :]:
            self._histories.append(self._follow(tokens[self._source], token))
        self._grams.extend(tokens)
        if self._length < _LONG:
            self._search(tokens)
        if not (self._length or self._change):
            return Draft("ngram", (), ())

        # A copy that catches up with the text's end goes on copying itself.
        period = len(tokens) - self._source
        originals = [self._source + i % period for i in range(depth)]
        copied = [tokens[position] for position in originals]
        first_length = _LONG if self._change else self._length
        evidence = [
            _REPLACED
            if tokens[position] in self._replacements
            else self._histories[position] * len(_MATCH_LENGTHS) + _CLASSES[min(length, _LONGEST)]
            for length, position in enumerate(originals, first_length)
        ]
        if self._change:
            evidence[0] = _AFTER_CHANGE
        return Draft("ngram", [self._replacements.get(token, token) for token in copied], evidence)

    def _follow(self, original: int, token: int) -> int:
        """Move past a committed token, and return its history."""
        change, self._change = self._change, None
        if not (self._length or change):
            return _FRESH
        self._source += 1
        if token == original:
            self._replacements.pop(original, None)
        elif token != self._replacements.get(original):
            self._change = (original, token) if self._length >= _LONG else None
            self._length = 0
            return _BROKE_A_COPY
        if change:
            self._replacements[change[0]] = change[1]
        self._length = _LONG if change else self._length + 1
        return _FORESEEN

    def _search(self, tokens: Sequence[int]) -> None:
        for source in self._grams.followers(tokens):
            length = _shared_ending(tokens, source)
            # Going on after a change is likelier than a short match elsewhere.
            if length > (_LONG // 2 if self._change else max(self._length, 1)):
                self._source, self._length, self._change = source, length, None


def _shared_ending(tokens: Sequence[int], source: int) -> int:
    length, most = 0, min(source, _LONGEST)
    while length < most and tokens[source - 1 - length] == tokens[-1 - length]:
        length += 1
    return length


class CopyDrafter:
    source: Source = "ngram"
    priors = _PRIORS

    def __init__(self) -> None:
        self._copiers = weakref.WeakKeyDictionary[Stream, Copier]()

    def propose(self, streams: Sequence[Stream], depth: int) -> list[Draft]:
        for stream in streams:
            if stream not in self._copiers:
                self._copiers[stream] = Copier(stream.tokens)
        return [self._copiers[stream].draft(stream.tokens, depth) for stream in streams]
