"""Biases, penalties and bans, kept as the sparse table that a `Pick` carries."""

import copy
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from leadout.sampling.params import SamplingParams

_BIAS, _PENALTY, _SHIFT = range(3)


class LogitEdits:
    """The repetition penalty sees prompt and output; presence and frequency only the output."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self._params = params
        self._penalty = params.repetition_penalty or 1.0
        self._penalized = self._penalty != 1 or params.presence_penalty or params.frequency_penalty
        self._rows: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._tokens = np.empty(64, np.int32)
        self._edits = np.empty((64, 3), np.float32)
        for token, bias in params.logit_bias.items():
            self._set(token, _BIAS, bias)
        if self._penalty != 1:
            for token in dict.fromkeys(prompt):
                self._set(token, _PENALTY, self._penalty)

    def table(self) -> tuple[NDArray[np.int32] | None, NDArray[np.float32] | None]:
        """Views, which follow later changes until `detach_table`."""
        count = len(self._rows)
        return (self._tokens[:count], self._edits[:count]) if count else (None, None)

    def detach_table(self) -> None:
        self._edits = self._edits.copy()  # tokens are only ever appended

    def copy(self) -> "LogitEdits":
        other = copy.copy(self)
        other._rows, other._counts = self._rows.copy(), self._counts.copy()
        other._tokens, other._edits = self._tokens.copy(), self._edits.copy()
        return other

    def count(self, token: int) -> None:
        if self._penalized:
            self._counts[token] = self._counts.get(token, 0) + 1
            self._set(token, _PENALTY, self._penalty)
            self._set(token, _SHIFT, self._shift(token))

    def ban(self, tokens: Iterable[int], banned: bool) -> None:
        for token in tokens:
            self._set(token, _SHIFT, -np.inf if banned else self._shift(token))

    def _shift(self, token: int) -> float:
        count = self._counts.get(token, 0)
        return -self._params.presence_penalty * (count > 0) - self._params.frequency_penalty * count

    def _set(self, token: int, column: int, value: float) -> None:
        if token not in self._rows:
            row = self._rows[token] = len(self._rows)
            if row == len(self._tokens):
                self._tokens = np.resize(self._tokens, 2 * row)
                self._edits = np.resize(self._edits, (2 * row, 3))
            self._tokens[row], self._edits[row] = token, (0, 1, 0)
        self._edits[self._rows[token], column] = value
