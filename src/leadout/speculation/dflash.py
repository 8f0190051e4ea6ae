"""Drafting a block of tokens in one pass of a DFlash model."""

import bisect
from collections.abc import Sequence

from leadout.backends.interface import NO_TOKEN, Backend
from leadout.models.batch import BatchBuffer, Segment
from leadout.models.dflash import DFlash
from leadout.speculation.draft import Draft, Stream
from leadout.speculation.stats import Source

# A token's evidence is the drafter's own probability of it, in classes split here. Tokens after
# the first have classes of their own: that the earlier ones were right says something too.
_EDGES = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
PRIORS = 2 * (0.1, 0.2, 0.3, 0.42, 0.57, 0.72, 0.85, 0.93, 0.97)


def draft_from(picked: Sequence[tuple[int, float]], min_confidence: float = 0.0) -> Draft:
    """`picked` holds each token with the drafter's probability of it."""
    tokens: list[int] = []
    evidence = []
    for token, confidence in picked:
        if token == NO_TOKEN or confidence < min_confidence:
            break
        evidence.append(bisect.bisect(_EDGES, confidence) + (len(_EDGES) + 1) * bool(tokens))
        tokens.append(token)
    return Draft("dflash", tokens, evidence, picked[0][0] if picked else None)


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

    def propose(self, streams: Sequence[Stream], depth: int) -> list[Draft]:
        most = self._model.block_size - 1
        masks = min(depth, most) if self._model.causal else most
        at_once = self._max_rows // (masks + 1)
        return [
            draft
            for start in range(0, len(streams), at_once)
            for draft in self._propose(streams[start : start + at_once], masks, min(depth, most))
        ]

    def _propose(self, streams: Sequence[Stream], masks: int, depth: int) -> list[Draft]:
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
        picked = self._backend.pick(logits, picks, tokens=self._model.tokens, confidence=True)
        return [
            draft_from(picked[start : start + depth], self._min_confidence)
            for start in range(0, len(picked), depth)
        ]
