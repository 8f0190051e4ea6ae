"""The results of picks: finished as they are computed, or read from a device on demand."""

from collections.abc import Callable, Sequence
from typing import overload

import numpy as np
from torch import Tensor

from leadout.backends.interface import NO_TOKEN, Pick, Picked
from leadout.backends.scores import Logprobs

# Takes logits, a row and a count. Gives the row's log-sum-exp, and its likeliest tokens in order.
Rank = Callable[[Tensor, int, int], tuple[float, list[int]]]


class LazyPicks(Sequence[Picked]):
    """Only the rows that are read are unpacked: most of a rejected draft's never are."""

    def __init__(self, count: int, read: Callable[[int], Picked]) -> None:
        self._indices = range(count)
        self._read = read

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Picked: ...

    @overload
    def __getitem__(self, index: slice) -> list[Picked]: ...

    def __getitem__(self, index: int | slice) -> Picked | list[Picked]:
        if isinstance(index, slice):
            return [self._read(each) for each in self._indices[index]]
        return self._read(self._indices[index])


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
