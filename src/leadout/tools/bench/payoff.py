"""Whether speculation pays: one request, timed in turn with drafts and without."""

import statistics
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from leadout.tools.bench.client import FailedRequestError
from leadout.tools.bench.figures import median
from leadout.tools.bench.results import SpecResult, SpecRow
from leadout.tools.bench.session import Session

# The fields that ask an engine to draft nothing. Only llama-server's older builds obey theirs.
_SWITCHES: Mapping[str | None, Mapping[str, Any]] = {
    "leadout": {"speculation": False},
    "llama.cpp": {"speculative.n_max": 0},
}
_REMEDY = (
    "Run this once with the server started with speculation and once without, and give both "
    "files to `leadout bench compare`."
)
# A repeat that takes this much more of its reply from drafts has been helped by the first.
_REMEMBERED_SHARE = 0.05


class Trial(NamedTuple):
    """One request."""

    row: SpecRow
    text: str


class _Pair(NamedTuple):
    drafting: Trial
    plain: Trial


class _NoSwitchError(Exception):
    """Its message says what the server did when it was asked to draft nothing."""


# Sends the row's request, with these fields over all others.
_Send = Callable[[Mapping[str, Any]], Awaitable[Trial]]


class Payoff:
    def __init__(self, session: Session[SpecResult], pairs: int) -> None:
        self._session = session
        self._engine = session.result.server.engine
        self._pairs = pairs

    @property
    def repeats_requests(self) -> bool:
        return self._pairs > 0 and self._engine in _SWITCHES

    async def measure(self, send: _Send) -> SpecRow:
        """The counts are those of the first request, which no other can have helped."""
        first = await send({})
        try:
            pairs = await self._alternate(first, send)
        except _NoSwitchError as error:
            self._pairs = 0
            self._session.note(f"No plain speed or speed-up: {error}. {_REMEDY}")
            return first.row
        row = first.row
        # Leadout's drafters keep no text, and its counts vary with the depths that it chooses.
        if self._engine != "leadout" and any(_was_helped(p.drafting.row, row) for p in pairs):
            row.notes.append("The drafter remembers earlier replies, so only the first pair counts")
            pairs = pairs[:1]
        if any(pair.drafting.text != pair.plain.text for pair in pairs):
            row.notes.append("The reply is not the same without speculation")
        if timed := [pair for pair in pairs if all(_is_timed(trial.row) for trial in pair)]:
            _add_medians(row, timed)
        elif pairs:
            row.notes.append("No speed-up: every pair of requests was disturbed or had no rate")
        return row

    async def _alternate(self, first: Trial, send: _Send) -> list[_Pair]:
        if not self._pairs or first.row.drafted == 0:
            return []
        if self._engine not in _SWITCHES:
            raise _NoSwitchError("this server has no known way to stop drafting for one request")
        pairs = [_Pair(first, await self._plain(send))]
        # The sides take turns to lead, so that a machine that is warming up favours neither.
        for number in range(1, self._pairs):
            if number % 2:
                plain, drafting = await self._plain(send), await send({})
            else:
                drafting, plain = await send({}), await self._plain(send)
            pairs.append(_Pair(drafting, plain))
        return pairs

    async def _plain(self, send: _Send) -> Trial:
        switch = _SWITCHES[self._engine]
        name = ", ".join(switch)
        try:
            trial = await send(switch)
        except FailedRequestError as error:
            if error.status in (400, 422):
                raise _NoSwitchError(f"the server refuses the field {name} ({error})") from None
            raise
        if not trial.row.is_sound:
            raise _NoSwitchError(f"no counts show that the server obeys the field {name}")
        if trial.row.drafted:
            raise _NoSwitchError(f"the server ignores the field {name}, and goes on drafting")
        return trial


def _was_helped(repeat: SpecRow, first: SpecRow) -> bool:
    later, earlier = ((row.accepted or 0) / (row.completion_tokens or 1) for row in (repeat, first))
    return later - earlier > _REMEMBERED_SHARE


def _is_timed(row: SpecRow) -> bool:
    return row.effective_tokens_per_second is not None and not row.disturbed


def _add_medians(row: SpecRow, pairs: list[_Pair]) -> None:
    row.effective_samples = [pair.drafting.row.effective_tokens_per_second or 0 for pair in pairs]
    row.plain_samples = [pair.plain.row.effective_tokens_per_second or 0 for pair in pairs]
    row.stream_tokens_per_second = median(p.drafting.row.stream_tokens_per_second for p in pairs)
    row.effective_tokens_per_second = statistics.median(row.effective_samples)
    row.plain_tokens_per_second = statistics.median(row.plain_samples)
    row.speed_up = row.effective_tokens_per_second / row.plain_tokens_per_second
    row.speed_up_ceiling = median(_ceiling(pair.drafting.row) for pair in pairs)
    if len(pairs) > 1:
        sides = (row.effective_samples, row.plain_samples)
        row.spread = max(max(rates) / min(rates) for rates in sides) - 1


def _ceiling(row: SpecRow) -> float | None:
    """Each accepted draft saves one round at most. The first token is not timed."""
    if row.accepted is None or not row.completion_tokens:
        return None
    tokens = row.completion_tokens - 1
    return tokens / max(tokens - row.accepted, 1)
