"""Noticing a broken drafter. It never changes the output, so nothing else would show it."""

import logging
from collections import deque

from leadout.speculation.stats import CONTEXT_BANDS, context_band

log = logging.getLogger(__name__)

# A sound drafter has the first token right about half the time even on filler, so its chance of
# missing this many in a row is one in a million. At a rate of a third it is one in 3,000.
_FEWEST_DRAFTS = 20
# Each lucky hit puts the verdict off by this many drafts.
_DRAFTS_A_HIT = 11
_MOST_DRAFTS = 64
_SOUND = 0.25

STRENGTHEN = "train it for longer, on prompts like yours, with `leadout train-drafter --from`"


class Health:
    """Watches how often a draft's first token is right, by context length, and warns once."""

    def __init__(self, *, fingerprint_matches: bool = False) -> None:
        self._fingerprint_matches = fingerprint_matches
        self._hits = {band: deque[bool](maxlen=_MOST_DRAFTS) for band in CONTEXT_BANDS}
        self._was_sound: dict[int, float] = {}
        # What has been logged, if anything.
        self.warning: str | None = None

    def needs_drafts(self, context_length: int) -> bool:
        """Whether there are still too few drafts at this length to judge by."""
        band = context_band(context_length)
        judged = self.warning or band in self._was_sound
        return not judged and len(self._hits[band]) < _MOST_DRAFTS

    def record(self, context_length: int, hit: bool) -> None:
        band = context_band(context_length)
        hits = self._hits[band]
        hits.append(hit)
        if len(hits) < _FEWEST_DRAFTS or self.warning:
            return
        rate = sum(hits) / len(hits)
        collapsed = len(hits) >= _FEWEST_DRAFTS + _DRAFTS_A_HIT * sum(hits)
        if rate >= _SOUND:
            self._was_sound[band] = rate
        # A drafter that has worked at this length has only met text that it cannot predict.
        elif collapsed and not any(edge >= band for edge in self._was_sound):
            self.warning = (
                f"The drafter's acceptance has collapsed: {sum(hits)} of its last {len(hits)} "
                f"drafts began with the right token, at a context of {context_length} tokens. "
                f"{self._cause(band)} The output is not affected."
            )
            log.warning("%s", self.warning)

    def _cause(self, band: int) -> str:
        weights = "it was trained for other weights; check the revisions of model and drafter"
        if self._fingerprint_matches:
            weights = f"it is too weak, since its fingerprint matches this model; {STRENGTHEN}"
        settings = "its sliding window or rotary settings are wrong; check its config"
        if self._was_sound:
            rate = self._was_sound[min(self._was_sound)]
            return f"It reached {rate:.0%} on shorter contexts, so most likely {settings}."
        if band == 0:
            return f"It fails even on short contexts, so most likely {weights}."
        return f"If it fails on a short prompt too, {weights}. If not, {settings}."
