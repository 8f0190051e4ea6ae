"""Biases, penalties and bans, kept as the sparse table that a `Pick` carries."""

import copy
from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from leadout.sampling.params import SamplingParams

_BIAS, _PENALTY, _SHIFT = range(3)
# llama.cpp's default for `repeat_last_n`.
_REPEAT_WINDOW = 64


class _Window:
    """How often each token occurs among the last `size`, or among all if that is -1."""

    def __init__(self, size: int, tokens: Sequence[int]) -> None:
        self._size = size
        self._last = deque(() if size < 0 else tokens[max(len(tokens) - size, 0) :])
        self.counts = dict(Counter(tokens if size < 0 else self._last))

    def copy(self) -> "_Window":
        other = copy.copy(self)
        other._last, other.counts = self._last.copy(), self.counts.copy()
        return other

    def add(self, token: int) -> Sequence[int]:
        """Returns the tokens whose counts may have changed."""
        self.counts[token] = self.counts.get(token, 0) + 1
        if self._size >= 0:
            self._last.append(token)
            if len(self._last) > self._size:
                self.counts[oldest := self._last.popleft()] -= 1
                return token, oldest
        return (token,)


class LogitEdits:
    """The repetition penalty sees prompt and output; presence and frequency only the output.

    With `repeat_last_n`, all three see the same window of both.
    """

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self._params = params
        penalty, size = params.repetition_penalty, -1
        if params.uses_repeat_penalty:
            penalty, size = params.repeat_penalty, _REPEAT_WINDOW
        self._penalty = penalty or 1.0
        last_n = params.repeat_last_n
        # By the column that each decides, for the penalties that are on.
        self._windows: dict[int, _Window] = {}
        if self._penalty != 1:
            self._windows[_PENALTY] = _Window(size if last_n is None else last_n, prompt)
        if params.presence_penalty or params.frequency_penalty:
            self._windows[_SHIFT] = _Window(-1, ()) if last_n is None else _Window(last_n, prompt)
        self._banned = frozenset[int]()
        self._rows: dict[int, int] = {}
        self._tokens = np.empty(64, np.int32)
        self._edits = np.empty((64, 3), np.float32)
        for token, bias in params.logit_bias.items():
            self._set(token, _BIAS, bias)
        for column, window in self._windows.items():
            self._update(window.counts, column)

    def table(self) -> tuple[NDArray[np.int32] | None, NDArray[np.float32] | None]:
        """Views, which follow later changes until `detach_table`."""
        count = len(self._rows)
        return (self._tokens[:count], self._edits[:count]) if count else (None, None)

    def detach_table(self) -> None:
        self._edits = self._edits.copy()  # tokens are only ever appended

    def copy(self) -> "LogitEdits":
        other = copy.copy(self)
        other._rows = self._rows.copy()
        other._windows = {column: window.copy() for column, window in self._windows.items()}
        other._tokens, other._edits = self._tokens.copy(), self._edits.copy()
        return other

    def count(self, token: int) -> None:
        for column, window in self._windows.items():
            self._update(window.add(token), column)

    def ban(self, tokens: Collection[int], banned: bool) -> None:
        self._banned = self._banned.union(tokens) if banned else self._banned.difference(tokens)
        self._update(tokens, _SHIFT)

    def _update(self, tokens: Iterable[int], column: int) -> None:
        counts = self._windows[column].counts if column in self._windows else {}
        for token in tokens:
            self._set(token, column, self._value(token, column, counts.get(token, 0)))

    def _value(self, token: int, column: int, count: int) -> float:
        if column == _PENALTY:
            return self._penalty if count else 1.0
        if token in self._banned:
            return -np.inf
        return -self._params.presence_penalty * (count > 0) - self._params.frequency_penalty * count

    def _set(self, token: int, column: int, value: float) -> None:
        if token not in self._rows:
            row = self._rows[token] = len(self._rows)
            if row == len(self._tokens):
                self._tokens = np.resize(self._tokens, 2 * row)
                self._edits = np.resize(self._edits, (2 * row, 3))
            self._tokens[row], self._edits[row] = token, (0, 1, 0)
        self._edits[self._rows[token], column] = value
