"""A model drafter's tokens as a draft, with its confidence in them as the evidence."""

import bisect
from collections.abc import Sequence

from leadout.backends.interface import NO_TOKEN, Picked
from leadout.speculation.drafters.interface import Draft
from leadout.speculation.stats import Source

# A token's evidence is the drafter's own probability of it, in classes split here. Tokens after
# the first have classes of their own: that the earlier ones were right says something too.
_EDGES = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
PRIORS = 2 * (0.1, 0.2, 0.3, 0.42, 0.57, 0.72, 0.85, 0.93, 0.97)


def draft_from(source: Source, picked: Sequence[Picked], min_confidence: float = 0.0) -> Draft:
    tokens: list[int] = []
    evidence = []
    for token, confidence, _ in picked:
        if token == NO_TOKEN or confidence < min_confidence:
            break
        evidence.append(bisect.bisect(_EDGES, confidence) + (len(_EDGES) + 1) * bool(tokens))
        tokens.append(token)
    return Draft(source, tokens, evidence, picked[0].token if picked else None)
