"""Drafting from a head of likely tokens, together with the other tokens that a request holds.

A reply in a language that the likely tokens do not cover keeps bringing new tokens, so its drafts
read the target's whole head. All of this follows from a request's tokens alone.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from leadout.backends.batch import BatchBuffer
from leadout.backends.interface import Activations, Backend, Ranking
from leadout.checkpoints.stored import StoredMatrix
from leadout.config.caches import REQUEST_HEAD_ROWS
from leadout.models.decoder import Decoder
from leadout.speculation.drafters.interface import Stream

# Without a selector, so many tokens of each row are kept for the noise to choose among.
CANDIDATES = 32
# A request takes the whole head while so many of its latest tokens could not have been drafted.
_RECENT_TOKENS, _MOST_MISSES = 64, 16
# Four-bit copies of the same rows differ by about a tenth.
_SAME_ROWS = 0.25
_COMPARED_ROWS = 8


class _RequestTokens:
    """The latest distinct tokens of a request that are not likely, and their rows of the head."""

    def __init__(self, width: int) -> None:
        self.tokens = np.zeros(REQUEST_HEAD_ROWS, np.int32)
        self.rows = np.empty((REQUEST_HEAD_ROWS, width), np.float32)
        # The places whose rows have yet to be looked up.
        self.stale: set[int] = set()
        # By token, the least recent first.
        self._places: dict[int, int] = {}
        self._misses = deque[int](maxlen=_MOST_MISSES)
        self._seen = 0

    @property
    def suffice(self) -> bool:
        return len(self._misses) < _MOST_MISSES or self._misses[0] < self._seen - _RECENT_TOKENS

    def catch_up(self, tokens: Sequence[int], is_likely: NDArray[np.bool_]) -> None:
        for offset in np.flatnonzero(~is_likely[list(tokens[self._seen :])]).tolist():
            token = tokens[position := self._seen + offset]
            if (place := self._places.pop(token, None)) is None:
                self._misses.append(position)
                if (place := len(self._places)) == REQUEST_HEAD_ROWS:
                    place = self._places.pop(next(iter(self._places)))
                self.tokens[place] = token
                self.stale.add(place)
            self._places[token] = place
        self._seen = len(tokens)

    def join(self, ranking: Ranking, final_rows: NDArray[np.float32]) -> Ranking:
        """As many candidates as before, from among both kinds."""
        if not (count := len(self._places)):
            return ranking
        # A matrix product would wake the threads of NumPy's BLAS beside the back end's.
        own = np.vecdot(final_rows[:, None], self.rows[:count])
        logits = np.concatenate([ranking.logits, own], 1)
        tokens = np.concatenate([ranking.columns, np.tile(self.tokens[:count], (len(own), 1))], 1)
        best = np.arange(len(own))[:, None], np.argpartition(logits, count, 1)[:, count:]
        peaks = np.maximum(own.max(1), ranking.totals)
        masses = np.exp(own - peaks[:, None]).sum(1) + np.exp(ranking.totals - peaks)
        return Ranking(tokens[best], logits[best], peaks + np.log(masses))


class CheapHead:
    def __init__(
        self, likely: NDArray[np.int32], target: Decoder, scale: float, backend: Backend, width: int
    ) -> None:
        """`likely` names the rows of the drafter's head, and `scale` is that of its logits."""
        assert target.head_rows
        self._likely, self._look_up, self._scale = likely, target.head_rows, scale
        self._is_likely = np.zeros(target.vocab_size, np.bool_)
        self._is_likely[likely] = True
        self._backend, self._width = backend, width
        self._buffer = BatchBuffer(0, backend.device)
        self._requests = weakref.WeakKeyDictionary[Stream, _RequestTokens]()

    def is_part_of_target(self, head: StoredMatrix) -> bool:
        """Whether a drafter's head copies the target's rows. Only then do their logits compare."""
        likely = self._likely[:_COMPARED_ROWS].tolist()
        theirs = self._backend.fetch(self._look_up(self._buffer.rows(likely), 1.0))()
        own = head.rows(0, len(likely)).read().dequantize().numpy()
        return bool(np.linalg.norm(own - theirs) <= _SAME_ROWS * np.linalg.norm(theirs))

    def serves(self, stream: Stream) -> bool:
        """Ask before each draft."""
        if (request := self._requests.get(stream)) is None:
            request = self._requests[stream] = _RequestTokens(self._width)
        request.catch_up(stream.tokens, self._is_likely)
        return request.suffice

    def extend(
        self, streams: Sequence[Stream], final_rows: Activations
    ) -> Callable[[Sequence[Ranking]], list[Ranking]]:
        """Queues its work. The function adds each stream's own tokens to its likely ones."""
        requests = [self._requests[stream] for stream in streams]
        read_rows, updates = self._backend.fetch(final_rows), []
        for request in requests:
            if places := list(request.stale):
                found = self._look_up(
                    self._buffer.rows(request.tokens[places].tolist()), self._scale
                )
                updates.append((request, places, self._backend.fetch(found)))

        def join(rankings: Sequence[Ranking]) -> list[Ranking]:
            for request, places, read in updates:
                request.rows[places] = read()
                request.stale.clear()
            blocks = read_rows().reshape(len(requests), -1, self._width)
            with np.errstate(all="ignore"):  # the walk stops at a row that is not finite
                return list(map(_RequestTokens.join, requests, rankings, blocks))

        return join
