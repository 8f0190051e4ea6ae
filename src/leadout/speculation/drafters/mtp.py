"""Drafting token after token with a checkpoint's own MTP head."""

import math
import weakref
from collections.abc import Callable, Sequence

from torch import Tensor

from leadout.backends.batch import Batch, BatchBuffer, Segment
from leadout.backends.interface import NO_TOKEN, Activations, Backend, Pick, Picked, Ranking, Span
from leadout.models.mtp import Mtp
from leadout.speculation.drafters.cheap_head import CANDIDATES, CheapHead
from leadout.speculation.drafters.confidence import PRIORS, draft_from
from leadout.speculation.drafters.interface import Draft, Stream, Text
from leadout.speculation.drafters.selector import walk
from leadout.speculation.stats import Source

# From final rows and their picks to what was picked, and its tokens as the embedding takes them.
_Choose = Callable[[Activations, Sequence[Pick]], tuple[Sequence[Picked], Tensor]]


class MtpDrafter:
    """A stream gets a draft only if it had rows in the last pass, whose final rows are still there.

    Where reading a token costs no wait, a chain ends once no stream's has `least_chance` to hold.
    """

    source: Source = "mtp"
    priors = PRIORS
    is_chain = True

    def __init__(
        self,
        model: Mtp,
        backend: Backend,
        max_rows: int,
        min_confidence: float,
        least_chance: float,
        cheap_head: CheapHead | None,
    ) -> None:
        self._model, self._backend, self._cheap_head = model, backend, cheap_head
        self._min_confidence = min_confidence
        self._least_chance = 0.0 if backend.is_asynchronous else least_chance
        self._buffer = BatchBuffer(max_rows, backend.device)
        self._pass_rows = 0
        # Each text's last row in that pass, and the row's position.
        self._last_rows = weakref.WeakKeyDictionary[Text, tuple[int, int]]()

    def follow(self, batch: Batch) -> None:
        self._pass_rows = len(batch.tokens)
        self._last_rows.clear()

    def settle(self, held: Sequence[tuple[Text, Span]]) -> None:
        rows, segments = list[int](), []
        for text, (first_row, count, position, slot) in held:
            rows += range(first_row, first_row + count)
            segments.append(
                Segment(slot, position, text.tokens[position + 1 : position + 1 + count], 0)
            )
            self._last_rows[text] = rows[-1], position + count - 1
        if held:
            tokens, spans, _ = self._buffer.fill(segments)
            self._model.write_context(self._target_rows(rows), tokens, spans)

    def warm_up(self, segment: Segment) -> None:
        tokens, spans, _ = self._buffer.fill([segment])
        rows = self._target_rows(range(len(tokens)))
        self._model.logits(self._model.final_rows(rows, tokens, spans))

    def propose(self, streams: Sequence[Stream], depth: int) -> list[Draft]:
        # One that was preempted may have resumed elsewhere.
        able = [s for s in streams if self._last_rows.get(s, (0, None))[1] == len(s.tokens) - 2]
        paths = dict(zip(able, self._chains(able, depth), strict=True)) if able and depth else {}
        return [draft_from("mtp", paths.get(each, ()), self._min_confidence) for each in streams]

    def _chains(self, streams: Sequence[Stream], depth: int) -> list[tuple[Picked, ...]]:
        rows = self._target_rows([self._last_rows[stream][0] for stream in streams])
        choose, steps, tokens = self._chooser(streams), list[Sequence[Picked]](), None
        for ahead in range(depth):
            anchors, spans, _ = self._buffer.fill(
                [Segment(s.slot, len(s.tokens) - 2 + ahead, s.tokens[-1:], 0) for s in streams]
            )
            rows = self._model.final_rows(rows, anchors if tokens is None else tokens, spans)
            picks = [each.sampler.draft_pick(row, ahead) for row, each in enumerate(streams)]
            picked, tokens = choose(rows, picks)
            steps.append(picked)
            if self._least_chance and _best_chance(steps) < self._least_chance:
                break
        return list(zip(*steps, strict=True))

    def _chooser(self, streams: Sequence[Stream]) -> _Choose:
        """All the streams share one reading of a head."""
        model, backend, head = self._model, self._backend, self._cheap_head
        if not (head and all([head.serves(stream) for stream in streams])):  # noqa: C419 (asks all)
            return lambda rows, picks: backend.draw(model.logits(rows, whole=bool(head)), picks)

        def choose(rows: Activations, picks: Sequence[Pick]) -> tuple[Sequence[Picked], Tensor]:
            extend = head.extend(streams, rows)
            tokens, logits, totals = backend.rank(model.logits(rows), CANDIDATES)()
            rankings = extend(list(map(Ranking, tokens[:, None], logits[:, None], totals[:, None])))
            paths = (walk(own, 0, [pick], None) for own, pick in zip(rankings, picks, strict=True))
            picked = [path[0] if path else Picked(NO_TOKEN, 0.0) for path in paths]
            return picked, self._buffer.rows([max(each.token, 0) for each in picked])

        return choose

    def _target_rows(self, rows: Sequence[int]) -> Activations:
        return self._model.target_rows(self._pass_rows, self._buffer.rows(rows))


def _best_chance(steps: Sequence[Sequence[Picked]]) -> float:
    return max(math.prod(each.confidence for each in path) for path in zip(*steps, strict=True))
