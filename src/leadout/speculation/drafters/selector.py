"""Choosing a draft among each row's likeliest tokens, from left to right, on the host.

A step depends on the one before it and reads a few rows of two large tables, so a device would gain
nothing. The host also needs no second wait for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from leadout.backends.interface import Pick, Picked, Ranking
from leadout.checkpoints.stored import StoredMatrix, damaged
from leadout.models.layout import SelectorLayout
from leadout.sampling.noise import noise

_ROWS_AT_ONCE = 4096


class Codebook:
    """A vector for each token, kept as BF16."""

    def __init__(self, stored: StoredMatrix) -> None:
        self._bits = np.empty(stored.shape, np.uint16)
        for start in range(0, len(self._bits), _ROWS_AT_ONCE):
            part = self._bits[start : start + _ROWS_AT_ONCE]
            values = stored.rows(start, start + len(part)).read().dequantize()
            if not np.isfinite(values.numpy()).all():
                raise damaged(stored.values, "holds a value that is not finite")
            part[:] = values.bfloat16().view(torch.int16).numpy().view(np.uint16)

    def __getitem__(self, tokens: int | NDArray[np.int32]) -> NDArray[np.float32]:
        return (self._bits[tokens].astype(np.uint32) << 16).view(np.float32)


class Selector:
    """DFlash2's. It adds to a candidate's logit how well it follows the token before it."""

    def __init__(self, layout: SelectorLayout) -> None:
        self.candidates = layout.candidates
        self.predecessors = Codebook(layout.predecessors)
        self.successors = Codebook(layout.successors)


class Links(NamedTuple):
    """A selector, with the projection of each row of one block."""

    selector: Selector
    gates: NDArray[np.float32]

    def scores(self, row: int, previous: int, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        gated = self.selector.predecessors[previous] * self.gates[row]
        scores: NDArray[np.float32] = np.vecdot(self.selector.successors[tokens], gated)
        return scores


def walk(ranking: Ranking, anchor: int, picks: Sequence[Pick], links: Links | None) -> list[Picked]:
    """`ranking` has a row for each pick, and names tokens. The path ends at a row with a fault.

    A sampled pick draws each token's noise as the target will, so the two tend to agree.
    """
    tokens, logits = ranking.columns, ranking.logits.astype(np.float64)
    with np.errstate(all="ignore"):
        # The selector was trained among the candidates, and knows nothing of the other tokens.
        coverage = np.exp(logits - ranking.totals[:, None]).sum(1).tolist()
        draws = noise(tokens, [pick.noise_key for pick in picks]) if picks[0].temperature else None
        path, previous = list[Picked](), anchor
        for row, pick in enumerate(picks):
            scores = (
                logits[row] + links.scores(row, previous, tokens[row]) if links else logits[row]
            )
            weights = np.exp((scores - scores.max()) / (pick.temperature or 1))
            if draws is not None:
                weights = _kept(weights, pick) / draws[row]
            # A winner's share of the race, noise included, says how well it would stand an error.
            winner = int(weights.argmax())
            confidence = float(weights[winner] / weights.sum()) * coverage[row]
            if not confidence > 0:
                break
            path.append(Picked(previous := int(tokens[row, winner]), min(confidence, 1.0)))
    return path


def _kept(weights: NDArray[np.float64], pick: Pick) -> NDArray[np.float64]:
    """Zero for those that min-p, top-k and top-p rule out. The largest weight is 1."""
    ordered = np.sort(weights[weights >= pick.min_p])[::-1][: pick.top_k or None]
    if not len(ordered):
        return weights
    within = np.count_nonzero(ordered.cumsum() - ordered < pick.top_p * ordered.sum())
    return np.where(weights >= ordered[within - 1], weights, 0)
