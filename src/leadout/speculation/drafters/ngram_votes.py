"""What earlier occurrences of the latest tokens say will follow, and how likely that is.

Each occurrence votes for the token after it. The one with the most weight is drafted, and those
who voted for it vote again. Its share of the weight, beside a weight of 1 for "none of these", is
its chance. So the length, age, number and agreement of the matches meet in one figure.

The weights are those of greatest likelihood on the replay benchmark's tuning half and on Granite's
prose and code, smoothed. Those of long matches in the prompt are raised, to suit whole-file edits.
"""

import bisect
import math
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from leadout.speculation.drafters.interface import Draft
from leadout.speculation.drafters.ngram_index import GAP

# A token's history. In a list of records, the keys were foreseen by a draft and will be again; the
# values broke one. `LIKELY` is a request's likely text.
IN_PROMPT, FRESH, FORESEEN, BROKE_A_DRAFT, LIKELY = range(5)

# A vote's weight, by the history of its token and by the length of its match, from these on.
_LENGTHS = (1, 2, 3, 4, 5, 6, 8, 12, 20, 32, 64)
_WEIGHTS = (
    (0.08, 0.25, 0.63, 1.2, 2, 3, 4.6, 6.6, 9.5, 22, 80),
    (0.15, 0.36, 0.55, 0.85, 1.2, 1.7, 2.4, 3.5, 6.5, 14, 36),
    (0.09, 0.3, 0.6, 0.95, 1.5, 2.5, 4.1, 6.2, 13, 34, 120),
    (0.13, 0.31, 0.52, 0.75, 1, 1.4, 1.8, 2.9, 6.5, 18, 59),
    (0.46, 0.85, 1.6, 2.9, 5, 8.6, 14, 22, 32, 45, 64),
)
_LONGEST = _LENGTHS[-1]
_BY_LENGTH = [
    [row[max(bisect.bisect(_LENGTHS, length) - 1, 0)] for length in range(_LONGEST + 1)]
    for row in _WEIGHTS
]
# A token that stands in place of its original, as it did the last time.
_REPLACED_WEIGHT = 4.0

_SLOTS = 8192
# What a factor of 1 counts for, and the most that is remembered. An even bet adds a quarter.
_PRIOR_KNOWN, _MOST_KNOWN = 1.5, 8.0
_MOST_FACTOR = 30.0

# A token's evidence is its chance, in classes split here.
_EDGES = (0.08, 0.14, 0.2, 0.28, 0.36, 0.45, 0.55, 0.65, 0.75, 0.83, 0.9, 0.94, 0.965, 0.98)
PRIORS = (0.07, 0.11, 0.18, 0.23, 0.3, 0.39, 0.5, 0.6, 0.7, 0.8, 0.87, 0.93, 0.965, 0.98, 0.993)

# Tokens, their histories, the position of its vote, the length of its match, a factor of its
# weight, and the tokens that it replaces.
Voter = tuple[Sequence[int], Sequence[int], int, int, float, Mapping[int, int]]


class Guess(NamedTuple):
    tokens: Sequence[int]
    chances: Sequence[float]

    def draft(self) -> Draft:
        return Draft("ngram", self.tokens, [bisect.bisect(_EDGES, each) for each in self.chances])


class Habits:
    """Factors of a vote's weight, learnt while serving: by its token, and by the one before.

    The rest of a word or of a tag holds far more often than a match's length says, and a number or
    what follows an opening quote far less. Tokens whose ids differ by `_SLOTS` share their factors.
    """

    BYTES = 4 * 4 * _SLOTS

    def __init__(self) -> None:
        self.of, self.after = (array("f", [1]) * _SLOTS for _ in range(2))
        self._known_of, self._known_after = (array("f", [_PRIOR_KNOWN]) * _SLOTS for _ in range(2))

    def record(self, before: int, token: int, chance: float, hit: bool) -> None:
        """One Newton step of a logistic regression, whose `known` is the curvature so far."""
        for factors, known, slot in (
            (self.of, self._known_of, token % _SLOTS),
            (self.after, self._known_after, before % _SLOTS),
        ):
            known[slot] = min(known[slot] + chance * (1 - chance), _MOST_KNOWN)
            factor = factors[slot] * math.exp((hit - chance) / known[slot])
            factors[slot] = min(max(factor, 1 / _MOST_FACTOR), _MOST_FACTOR)


def elect(
    voters: Sequence[Voter], token: int, habits: Habits, depth: int, least_chance: float
) -> Guess:
    """What follows `token`, up to where the chance of it all falls below `least_chance`."""
    drafted: list[int] = []
    chances = []
    survival, factors = 1.0, habits.of
    for step in range(depth):
        none_of_these = 1 / habits.after[token % _SLOTS]
        weights: dict[int, float] = {}
        parties: dict[int, list[Voter]] = {}
        for voter in voters:
            tokens, histories, position, length, factor, replacements = voter
            if (token := tokens[position + step]) == GAP:
                continue
            if token in replacements:
                token, weight = replacements[token], _REPLACED_WEIGHT
            else:
                length = length + step if length + step < _LONGEST else _LONGEST
                weight = factor * _BY_LENGTH[histories[position + step]][length]
            weight *= factors[token % _SLOTS]
            if token in weights:
                weights[token] += weight
                parties[token].append(voter)
            else:
                weights[token], parties[token] = weight, [voter]
        if not weights:
            break
        token = max(weights, key=weights.__getitem__)
        chance = weights[token] / (none_of_these + sum(weights.values()))
        drafted.append(token)
        chances.append(chance)
        if (survival := survival * chance) < least_chance:
            break
        voters = parties[token]
    return Guess(drafted, chances)
