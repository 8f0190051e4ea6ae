"""What a forward pass costs on this machine, fitted while serving.

    seconds = pace * (a + b * rows + c * distinct experts + d * keys read + e * rows * keys)

The terms are fitted to one running mean for each kind of pass, not to recent passes, so a long
stretch of one kind does not erase what is known of the others. `pace` follows the machine's
changing speed, which would otherwise be mistaken for a difference between kinds.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_KIND_MEMORY = 32
_PACE_MEMORY = 12
_REFIT_EVERY = 32
# A pass that takes more than this times its prediction was disturbed.
_OUTLIER = 1.5
# Where the passes seen so far cannot tell terms apart, the time is not put down to the context:
# measured at 30 tokens, that would be a thousand times too much at 30,000.
_RIDGE = np.array([1e-5, 1e-5, 1e-5, 1e-3, 1e-3])


class Load(NamedTuple):
    sequences: int
    rows: int
    # The context length, summed over the sequences and over the rows.
    sequence_keys: int
    row_keys: int

    def deeper(self, rows: int, context: int) -> "Load":
        """With more rows for a sequence that is already counted."""
        return Load(self[0], self[1] + rows, self[2], self[3] + rows * context)


@dataclass(frozen=True)
class Mixture:
    layers: int
    experts: int
    top_k: int


class ExpertUnion:
    """How many distinct experts some rows touch.

    Rows of one text favour the same experts, so `rows` of them touch as many as `rows ** spread`
    independent ones would. The spread is measured, for each number of sequences.
    """

    def __init__(self, mixture: Mixture) -> None:
        self._all = mixture.layers * mixture.experts
        self._missed = 1 - mixture.top_k / mixture.experts
        self._spreads: dict[int, float] = {}

    def expected(self, load: Load) -> float:
        spread = self._spreads.get(load.sequences.bit_length(), 0.85)
        return self._all * (1 - math.pow(self._missed, math.pow(load.rows, spread)))

    def observe(self, load: Load, experts: int) -> None:
        if load.rows > 1 and 0 < experts < self._all and self._missed > 0:
            independent = math.log(1 - experts / self._all) / math.log(self._missed)
            spread = math.log(max(independent, 1)) / math.log(load.rows)
            known = self._spreads.get(kind := load.sequences.bit_length(), spread)
            self._spreads[kind] = known + (spread - known) / 8


@dataclass
class _Kind:
    terms: list[float]
    # At a pace of 1. The mean is geometric, as the pace's is; two sorts of mean would drift apart.
    seconds: float = 1.0
    count: int = 0


class CostModel:
    def __init__(self, mixture: Mixture | None = None) -> None:
        self._union = ExpertUnion(mixture) if mixture else None
        self._kinds: dict[tuple[int, int, int], _Kind] = {}
        self._weights = [0.0] * 5
        self._pace = 1.0
        self._observed = 0

    def seconds(self, load: Load) -> float:
        """0 until something has been observed."""
        experts = self._union.expected(load) if self._union else 0
        a, b, c, d, e = self._weights
        return self._pace * (a + b * load[1] + c * experts + d * load[2] + e * load[3])

    def observe(self, load: Load, seconds: float, experts: int = 0) -> None:
        if self._union:
            self._union.observe(load, experts)
        key = (
            load.sequences.bit_length(),
            round(2 * math.log2(load.rows)),
            (load.sequence_keys // load.sequences // 256).bit_length(),
        )
        terms = [1.0, load.rows, experts, load.sequence_keys, load.row_keys]
        seconds = max(seconds, 1e-9)
        kind = self._kinds.setdefault(key, _Kind(terms))
        settled = kind.count >= 4
        if settled:
            # From the kind's own mean: the pace would chase any error of the fit without end.
            predicted = self._pace * kind.seconds
            seconds = min(seconds, _OUTLIER * predicted)
            self._pace *= (seconds / predicted) ** (1 / _PACE_MEMORY)
        kind.count += 1
        share = 1 / min(kind.count, _KIND_MEMORY)
        pairs = zip(kind.terms, terms, strict=True)
        kind.terms = [mean + (value - mean) * share for mean, value in pairs]
        kind.seconds *= (seconds / self._pace / kind.seconds) ** share
        self._observed += 1
        if not settled or self._observed % _REFIT_EVERY == 0:
            self._fit()

    def _fit(self) -> None:
        """Least relative error, trusting the kinds that were seen more."""
        kinds = self._kinds.values()
        trust = np.sqrt([min(kind.count, _KIND_MEMORY) for kind in kinds])
        terms = np.array([kind.terms for kind in kinds])
        terms *= (trust / [kind.seconds for kind in kinds])[:, None]
        self._weights = _fit_non_negative(terms, trust).tolist()


def _fit_non_negative(
    terms: NDArray[np.float64], targets: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Drops the most negative term until none is left."""
    sizes = np.linalg.norm(terms, axis=0)
    active, weights = np.flatnonzero(sizes), np.zeros(terms.shape[1])
    while True:
        unit = terms[:, active] / sizes[active]
        solution = np.linalg.solve(unit.T @ unit + np.diag(_RIDGE[active]), unit.T @ targets)
        if solution.min() >= 0:
            weights[active] = solution / sizes[active]
            return weights
        active = np.delete(active, solution.argmin())
