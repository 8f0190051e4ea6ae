"""Drafting a block of tokens in one pass of a DFlash model."""

import bisect
from collections.abc import Sequence

from leadout.backends.batch import Batch, BatchBuffer, Segment
from leadout.backends.interface import NO_TOKEN, Backend, Picked, Span
from leadout.models.dflash import DFlash
from leadout.speculation.drafters.interface import Draft, Stream
from leadout.speculation.stats import Source

# A token's evidence is the drafter's own probability of it, in classes split here. Tokens after
# the first have classes of their own: that the earlier ones were right says something too.
_EDGES = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
PRIORS = 2 * (0.1, 0.2, 0.3, 0.42, 0.57, 0.72, 0.85, 0.93, 0.97)


def draft_from(picked: Sequence[Picked], min_confidence: float = 0.0) -> Draft:
    tokens: list[int] = []
    evidence = []
    for token, confidence, _ in picked:
        if token == NO_TOKEN or confidence < min_confidence:
            break
        evidence.append(bisect.bisect(_EDGES, confidence) + (len(_EDGES) + 1) * bool(tokens))
        tokens.append(token)
    return Draft("dflash", tokens, evidence, picked[0].token if picked else None)


class DFlashDrafter:
    """The streams must hold pages for a whole block from their last token on."""

    source: Source = "dflash"
    priors = PRIORS

    def __init__(
        self, model: DFlash, backend: Backend, max_rows: int, min_confidence: float
    ) -> None:
        self._model = model
        self._backend = backend
        self._max_rows = max(max_rows, model.block_size)
        self._buffer = BatchBuffer(self._max_rows, backend.device)
        self._min_confidence = min_confidence

    def follow(self, batch: Batch) -> None:
        self._model.context.follow(batch)

    def settle(self, held: Sequence[Span]) -> None:
        self._model.context.settle(held)

    def warm_up(self, segment: Segment) -> None:
        self._model(self._buffer.fill([segment]))

    def propose(self, streams: Sequence[Stream], depth: int) -> list[Draft]:
        most = self._model.block_size - 1
        depth = min(depth, most)
        masks = depth if self._model.causal else most
        at_once = self._max_rows // (masks + 1)
        # Every pass is queued before any result is read, so that a GPU is waited for once.
        passes = [
            self._run_pass(streams[start : start + at_once], masks, depth)
            for start in range(0, len(streams), at_once)
        ]
        return [
            draft_from(picked[start : start + depth], self._min_confidence)
            for picked in passes
            for start in range(0, len(picked), depth)
        ]

    def _run_pass(self, streams: Sequence[Stream], masks: int, depth: int) -> Sequence[Picked]:
        block = [self._model.mask_token] * masks
        segments = [
            Segment(s.slot, len(s.tokens) - 1, [s.tokens[-1], *block], depth, masks - depth)
            for s in streams
        ]
        logits = self._model(self._buffer.fill(segments))
        picks = [
            stream.sampler.draft_pick(index * depth + ahead, ahead)
            for index, stream in enumerate(streams)
            for ahead in range(depth)
        ]
        return self._backend.pick(logits, picks, tokens=self._model.tokens, confidence=True)
