"""Finishing picks on the back ends that return each result as they compute it."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from leadout.backends.interface import NO_TOKEN, Pick, Picked
from leadout.backends.scores import Logprobs

# Takes logits, a row and a count. Gives the row's log-sum-exp, and its likeliest tokens in order.
Rank = Callable[[Tensor, int, int], tuple[float, list[int]]]


def finish_pick(logits: Tensor, pick: Pick, token: int, confidence: float, rank: Rank) -> Picked:
    if pick.forced is not None:
        token, confidence = pick.forced, 1.0
    if pick.logprobs is None or token == NO_TOKEN:
        return Picked(token, confidence)
    total, top = rank(logits, pick.row, pick.logprobs)
    row = logits[pick.row].cpu().numpy()
    chosen, *values = (value - total for value in row[[token, *top]].tolist())
    place = 1 + int(np.count_nonzero(row > row[token]))
    return Picked(token, confidence, Logprobs(chosen, place, list(zip(top, values, strict=True))))
