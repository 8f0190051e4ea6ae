"""What the round loop asks of a drafting policy, and the policy of a fixed depth."""

from collections.abc import Sequence
from typing import Protocol

from leadout.speculation.cost import Load
from leadout.speculation.drafters.interface import Draft, Drafter, Stream
from leadout.speculation.health import Health


class Policy(Protocol):
    @property
    def warning(self) -> str | None:
        """Why the model drafter seems to be broken, if it does."""

    def plan(
        self, streams: Sequence[Stream], limits: Sequence[int], spare_rows: int
    ) -> list[Draft | None]:
        """A draft for each stream, no longer than its limit, and `spare_rows` tokens in all."""

    def settle(self, stream: Stream, committed: Sequence[int]) -> None:
        """The tokens that the round went on to add to a planned stream."""

    def observe(self, load: Load, seconds: float, experts: int, misses: int) -> None:
        """What a round without prefill took, from its forward pass to its last token.

        Of the `experts` that it read, `misses` came from a slow tier.
        """


class FixedDepth:
    def __init__(self, drafter: Drafter, depth: int, health: Health | None = None) -> None:
        self._drafter = drafter
        self._depth = depth
        self._health = health or Health()
        self._first_guesses: dict[Stream, int | None] = {}

    @property
    def warning(self) -> str | None:
        return self._health.warning

    def plan(
        self, streams: Sequence[Stream], limits: Sequence[int], spare_rows: int
    ) -> list[Draft | None]:
        depth = min(self._depth, spare_rows // len(streams))
        able = [stream for stream, limit in zip(streams, limits, strict=True) if limit and depth]
        drafts = dict(zip(able, self._drafter.propose(able, depth), strict=True)) if able else {}
        self._first_guesses = {stream: draft.first_guess for stream, draft in drafts.items()}
        return [
            drafts[stream].first(limit) if stream in drafts and drafts[stream].tokens else None
            for stream, limit in zip(streams, limits, strict=True)
        ]

    def settle(self, stream: Stream, committed: Sequence[int]) -> None:
        if (guess := self._first_guesses.get(stream)) is not None:
            self._health.record(len(stream.tokens), guess == committed[0])

    def observe(self, load: Load, seconds: float, experts: int, misses: int) -> None:
        """Costs do not change a fixed depth."""
