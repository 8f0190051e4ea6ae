"""Counts of drafted and accepted tokens, for one request or for the whole engine."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

Source = Literal["dflash", "mtp", "ngram"]

# Lower edges, in tokens, of the context lengths over which acceptance is kept apart.
CONTEXT_BANDS = (0, 512, 2048, 8192, 32768, 131072)


def context_band(context_length: int) -> int:
    return max(edge for edge in CONTEXT_BANDS if edge <= context_length)


@dataclass
class DraftCounts:
    """What became of the drafts that were verified. Bonus tokens are not counted."""

    # Rounds by (drafted, accepted). Every other figure follows from this one.
    outcomes: Counter[tuple[int, int]] = field(default_factory=Counter)

    @property
    def rounds(self) -> int:
        return self.outcomes.total()

    @property
    def drafted(self) -> int:
        return sum(drafted * count for (drafted, _), count in self.outcomes.items())

    @property
    def accepted(self) -> int:
        return sum(accepted * count for (_, accepted), count in self.outcomes.items())

    def drafted_at(self, position: int) -> int:
        """Rounds whose draft reached `position`, counted from 0."""
        return sum(count for (drafted, _), count in self.outcomes.items() if drafted > position)

    def accepted_at(self, position: int) -> int:
        return sum(count for (_, accepted), count in self.outcomes.items() if accepted > position)


@dataclass
class SpeculationStats:
    """Draft counts by source and by the lower edge of the context band."""

    counts: dict[tuple[Source, int], DraftCounts] = field(default_factory=dict)

    def record(self, source: Source, context_length: int, drafted: int, accepted: int) -> None:
        band = context_band(context_length)
        self.counts.setdefault((source, band), DraftCounts()).outcomes[drafted, accepted] += 1

    def total(self, source: Source | None = None, band: int | None = None) -> DraftCounts:
        """The sum over all sources and bands, or over the one given."""
        total = DraftCounts()
        for (its_source, its_band), counts in self.counts.items():
            if source in (None, its_source) and band in (None, its_band):
                total.outcomes.update(counts.outcomes)
        return total
