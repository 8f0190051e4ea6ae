"""The chance that a drafted token is right, learnt while serving.

The output never depends on a draft, so a draft can be scored against the committed tokens whether
or not it was verified. The estimates thus stay true for drafts that the planner keeps declining.
"""

from collections.abc import Sequence
from dataclasses import dataclass

# How many outcomes a drafter's first guess counts for, and about how many of a class are kept.
_PRIOR_OUTCOMES = 40.0
_SCOPE_MEMORY = 1000
# How many hits and misses a request is assumed to share with its scope, and how many it keeps.
_SHARED_OUTCOMES = 6.0
_REQUEST_MEMORY = 100
# A text can be poor for guesses and good for near-certainties, so these lean apart.
_SURE = 0.85
# A chance below this is not worth a row on any machine.
_NEGLIGIBLE = 0.02


class Calibration:
    """The chance of each evidence class, over all the requests of one scope."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.chances = list(priors)
        self._counts = [_PRIOR_OUTCOMES] * len(priors)

    def record(self, evidence: int, hit: bool) -> None:
        count = self._counts[evidence] = min(self._counts[evidence] + 1, _SCOPE_MEMORY)
        self.chances[evidence] += (hit - self.chances[evidence]) / count


@dataclass
class _Lean:
    """How a request's outcomes compare with its scope's chances."""

    hits: float = 0.0
    misses: float = 0.0
    expected_hits: float = 0.0
    expected_misses: float = 0.0
    odds_factor: float = 1.0

    def record(self, chance: float, hit: bool) -> None:
        keep, shared = 1 - 1 / _REQUEST_MEMORY, _SHARED_OUTCOMES
        self.hits = self.hits * keep + hit
        self.misses = self.misses * keep + (not hit)
        self.expected_hits = self.expected_hits * keep + chance
        self.expected_misses = self.expected_misses * keep + 1 - chance
        self.odds_factor = (self.hits + shared) / (self.expected_hits + shared)
        self.odds_factor /= (self.misses + shared) / (self.expected_misses + shared)


class Acceptance:
    """One request's chances. Its few outcomes shift the odds of many classes together."""

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._leans = (_Lean(), _Lean())

    def record(self, evidence: int, hit: bool) -> None:
        chance = self._calibration.chances[evidence]
        self._leans[chance >= _SURE].record(chance, hit)
        self._calibration.record(evidence, hit)

    def survival(self, evidence: Sequence[int]) -> list[float]:
        """For each token of a draft, the chance that it and all before it are right."""
        curve, survival = [], 1.0
        for kind in evidence:
            chance = self._calibration.chances[kind]
            leaning = chance * self._leans[chance >= _SURE].odds_factor
            survival *= leaning / (leaning + 1 - chance)
            if survival < _NEGLIGIBLE:
                break
            curve.append(survival)
        return curve
