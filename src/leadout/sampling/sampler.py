"""One request's sampling state. Only committed tokens change it, one at a time."""

import copy
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress

from leadout.backends.interface import Pick
from leadout.errors import RequestError
from leadout.sampling.edits import LogitEdits
from leadout.sampling.grammar import Constraint
from leadout.sampling.params import SamplingParams

_MASK = 2**64 - 1
# Colder than this is greedy; its reciprocal would overflow the logits.
_COLDEST = 1e-5
_LARGEST_TOP_K = 2**31 - 1


def _scramble(value: int) -> int:
    """One step of SplitMix64."""
    value = value + 0x9E3779B97F4A7C15 & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        end_tokens: Collection[int],
        constraint: Constraint | None = None,
        constraint_starts_after: int | None = None,
    ) -> None:
        """`end_tokens` are all that would end the request."""
        temperature = 1.0 if params.temperature is None else params.temperature
        self._options = (
            temperature if temperature >= _COLDEST else 0.0,
            min(max(params.top_k or 0, 0), _LARGEST_TOP_K),
            params.top_p or 1.0,
            params.min_p or 0.0,
        )
        self._seed = _scramble(secrets.randbits(64) if params.seed is None else params.seed & _MASK)
        self._logprobs = params.logprobs
        self._position = len(prompt)
        self._may_end_at = len(prompt) + params.min_tokens
        self._edits = LogitEdits(params, prompt)
        self._end_tokens = end_tokens
        self._banned = False
        self._constraint = constraint
        self._awaited = constraint_starts_after if constraint else None

    @property
    def greedy(self) -> bool:
        return self._options[0] == 0

    def picks(self, row: int, drafted: Sequence[int] = ()) -> list[Pick]:
        """How the next token is chosen, and the token after each drafted one, should that hold.

        They end where the draft cannot hold, or where its grammar would fail. Such a failure is
        raised only once the tokens before it have been committed.
        """
        picks = [self._pick(row)]
        ahead = self._fork() if drafted else self
        with suppress(RequestError):
            for token in drafted:
                if token in self._end_tokens or not allows(picks[-1], token):
                    break
                ahead.advance(token)
                picks.append(ahead._pick(row + len(picks)))
                ahead._edits.detach_table()
        return picks

    def draft_pick(self, row: int, ahead: int) -> Pick:
        """How a drafter should guess the token `ahead` places after the next: by the same noise."""
        return Pick(row, *self._options, self._noise_key(ahead))

    def forbid(self, token: int) -> None:
        """Never pick `token` from here on."""
        self._edits.ban([token], True)

    def advance(self, token: int) -> None:
        self._position += 1
        self._edits.count(token)
        if self._awaited is not None:
            self._awaited = None if token == self._awaited else self._awaited
        elif self._constraint:
            self._constraint.advance(token)

    def _pick(self, row: int) -> Pick:
        constraint = self._constraint if self._awaited is None else None
        allowed = constraint.allowed() if constraint else None
        too_early = self._position < self._may_end_at or self._awaited is not None
        banned = too_early and not (constraint and constraint.exhausted)
        if banned != self._banned:
            self._edits.ban(self._end_tokens, banned)
            self._banned = banned
        return Pick(
            row,
            *self._options,
            self._noise_key(0),
            *self._edits.table(),
            allowed,
            None,
            self._logprobs,
        )

    def _fork(self) -> "Sampler":
        fork = copy.copy(self)
        fork._edits = self._edits.copy()
        fork._constraint = self._constraint and self._constraint.copy()
        return fork

    def _noise_key(self, ahead: int) -> int:
        return _scramble(self._seed + self._position + ahead)


def allows(pick: Pick, token: int) -> bool:
    """Whether the pick's grammar does."""
    mask, (word, bit) = pick.allowed, divmod(token, 32)
    return mask is None or (word < len(mask) and bool(mask[word] >> bit & 1))
