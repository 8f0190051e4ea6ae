"""The one interface of all drafters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from leadout.backends.batch import Batch, Segment
from leadout.backends.interface import Span
from leadout.sampling.sampler import Sampler
from leadout.speculation.stats import Source


@dataclass(frozen=True)
class Draft:
    source: Source
    tokens: Sequence[int]
    # For each token, a class of its drafter's choosing that says how likely it is to be right if
    # those before it are. The planner learns what each class is worth.
    evidence: Sequence[int]
    # A model's first token even if it was too unsure to be drafted, to judge its health by.
    first_guess: int | None = None

    def first(self, count: int) -> "Draft":
        return Draft(self.source, self.tokens[:count], self.evidence[:count])


class Text(Protocol):
    @property
    def tokens(self) -> Sequence[int]:
        """The prompt and all that is committed. It only ever grows."""


class Stream(Text, Protocol):
    """A request, as a drafter sees it."""

    @property
    def prompt_length(self) -> int: ...

    @property
    def scope(self) -> bytes | None:
        """What is learnt from it serves only streams of the same scope. `None` shares nothing."""

    @property
    def likely_text(self) -> Sequence[Sequence[int]]:
        """Pieces that its reply may well hold, although its prompt may not."""

    @property
    def slot(self) -> int: ...

    @property
    def sampler(self) -> Sampler: ...


class Drafter(Protocol):
    @property
    def source(self) -> Source: ...

    @property
    def priors(self) -> Sequence[float]:
        """A first guess of each evidence class's chance."""

    @property
    def is_chain(self) -> bool:
        """Whether each token of a draft takes a pass of its own."""

    def propose(self, streams: Sequence[Stream], depth: int) -> list[Draft]:
        """For each stream, up to `depth` tokens to follow its last one."""


class ModelDrafter(Drafter, Protocol):
    """It reads the target's layers, so it hears of every round, whether or not it drafts.

    What it taps and which cache groups it joins are in its `DrafterLayout`.
    """

    def follow(self, batch: Batch) -> None:
        """The target's pass over this batch has been queued, and has yet to be waited for."""

    def settle(self, held: Sequence[tuple[Text, Span]]) -> None:
        """These rows of that pass held, and each text has the token after its rows.

        Each page that they complete must now be written.
        """

    def warm_up(self, segment: Segment) -> None:
        """Run each kind of pass once, on the pages of this segment."""
