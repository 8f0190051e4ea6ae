"""The outputs of the target's layers that a drafter reads, and when they go into its cache."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.batch import Batch
from leadout.backends.interface import Activations, Span
from leadout.backends.paging import PAGE_TOKENS
from leadout.models.binding import Binder
from leadout.models.decoder import Tap
from leadout.models.layout import DrafterLayout

_Rows = list[NDArray[np.float32]]


class Features:
    """What the target's taps copied in its last pass, side by side."""

    def __init__(self, layout: DrafterLayout, binder: Binder, max_rows: int) -> None:
        blocks, self.rows = binder.taps(layout.tap_norms, max_rows, layout.tap_width)
        self.taps, self.max_rows = list(map(Tap, layout.taps, blocks)), max_rows


class Feed:
    """Writes every row at once, so that a GPU's launches are queued while the target still runs.

    Rows that the target rejects are overwritten before any is read.
    """

    def __init__(self, features: Features, write: Callable[[Activations, Tensor], None]) -> None:
        self._features = features
        self._write = write

    def follow(self, batch: Batch) -> None:
        """The target's pass over this batch has been queued."""
        self._write(self._features.rows(len(batch.tokens)), batch.spans)

    def settle(self, held: Sequence[Span]) -> None:
        """These rows of that pass held."""

    def flush(self, spans: Tensor) -> None:
        """The drafter is about to attend from these spans."""


class LazyFeed(Feed):
    """For the CPU. A stream's rows wait until their page is complete, or a draft needs them.

    A paused drafter's weights are then read once a page, and not once a token.
    """

    def __init__(self, features: Features, write: Callable[[Activations, Tensor], None]) -> None:
        super().__init__(features, write)
        # By slot, the rows that wait and the position after them. They lie in one page.
        self._waiting: dict[int, tuple[_Rows, int]] = {}

    def follow(self, batch: Batch) -> None:
        self._latest = self._features.rows(len(batch.tokens)).numpy()

    def settle(self, held: Sequence[Span]) -> None:
        due = []
        for span in held:
            rows, end = self._take_before(span), span.first_position + span.rows
            own = self._latest[span.first_row : span.first_row + span.rows]
            if end // PAGE_TOKENS > span.first_position // PAGE_TOKENS:
                due.append((span.slot, [*rows, *own], end))
            else:
                self._waiting[span.slot] = [*rows, *own.copy()], end
        self._write_due(due)

    def flush(self, spans: Tensor) -> None:
        drafted = map(Span._make, spans.tolist())
        self._write_due([(s.slot, self._take_before(s), s.first_position) for s in drafted])

    def _take_before(self, span: Span) -> _Rows:
        """A new request starts with a page, and so gets nothing that another left in its slot."""
        rows, end = self._waiting.pop(span.slot, ([], 0))
        count = len(rows) - (end - span.first_position)
        return rows[:count] if 0 <= count <= len(rows) else []

    def _write_due(self, due: Sequence[tuple[int, _Rows, int]]) -> None:
        staged: _Rows = []
        spans = []
        for slot, rows, end in due:
            spans += [Span(len(staged), len(rows), end - len(rows), slot)] if rows else []
            staged += rows
        if staged:
            self._write(*map(torch.from_numpy, (np.array(staged), np.array(spans, np.int32))))
