"""The chance that a drafted token is right, learnt while serving.

The output never depends on a draft, so a draft can be scored against the committed tokens whether
or not it was verified. The estimates thus stay true for drafts that the planner keeps declining.
"""

from collections.abc import Sequence

# How many outcomes the wider estimate counts for, against a class's own.
_PRIOR_WEIGHT = 20.0
# About how many outcomes of a class are remembered by the engine, and by one request.
_ENGINE_MEMORY = 400
_REQUEST_MEMORY = 48
# A chance below this is not worth a row on any machine.
_NEGLIGIBLE = 0.02


class Acceptance:
    """Chances by evidence class. A request's own lean on the engine's until they have data."""

    def __init__(self, wider: "Acceptance | Sequence[float]") -> None:
        self._wider = wider if isinstance(wider, Acceptance) else None
        self._priors: Sequence[float] = (
            list(wider.chances) if isinstance(wider, Acceptance) else wider
        )
        self._keep = 1 - 1 / (_REQUEST_MEMORY if self._wider else _ENGINE_MEMORY)
        self._hits = [0.0] * len(self._priors)
        self._tries = [0.0] * len(self._priors)
        self.chances: list[float] = list(self._priors)

    def record(self, evidence: int, hit: bool) -> None:
        hits = self._hits[evidence] = self._hits[evidence] * self._keep + hit
        tries = self._tries[evidence] = self._tries[evidence] * self._keep + 1
        prior_hits = self._priors[evidence] * _PRIOR_WEIGHT
        self.chances[evidence] = (hits + prior_hits) / (tries + _PRIOR_WEIGHT)
        if self._wider:
            self._wider.record(evidence, hit)

    def survival(self, evidence: Sequence[int]) -> list[float]:
        """For each token of a draft, the chance that it and all before it are right."""
        curve, chance = [], 1.0
        for kind in evidence:
            chance *= self.chances[kind]
            if chance < _NEGLIGIBLE:
                break
            curve.append(chance)
        return curve
