"""Having the engine write replies, and keeping what a drafter would have tapped meanwhile."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from leadout.backends.batch import Batch
from leadout.backends.interface import Span
from leadout.engine.interface import Engine, GuardSettings, Request, Update
from leadout.errors import LeadoutError
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder, Tap
from leadout.models.layout import ModelLayout
from leadout.sampling.params import SamplingParams
from leadout.tools.train.workspace import RecordedReply

# A token and its features.
_Row = tuple[int, bytes]


class Recorder:
    """It needs an engine without speculation or prefix cache, so that each row is computed."""

    def __init__(self, taps: Sequence[int], window: int | None, max_tokens: int) -> None:
        self._taps = taps
        self._window = window
        # Earlier rows can be in no reply's window.
        self._kept_rows = window and window + max_tokens
        self._slots: dict[int, list[_Row]] = {}

    def decoder(self, layout: ModelLayout, binder: Binder, max_rows: int) -> Decoder:
        return _TappedDecoder(layout, binder, max_rows, self._taps, self._note)

    def reply(self, tokens: Sequence[int], prompt_length: int) -> RecordedReply:
        """Call it on the engine's thread, in the round that gave the last of `tokens`."""
        # Any slot with these tokens will do: equal tokens have equal features.
        wanted = list(tokens[:-1])
        rows = next(
            rows
            for rows in self._slots.values()
            if len(rows) == len(wanted) and [token for token, _ in rows] == wanted
        )
        first = max(prompt_length - self._window, 0) if self._window else 0
        data = bytearray().join(features for _, features in rows[first:])
        features = torch.frombuffer(data, dtype=torch.bfloat16).view(len(rows) - first, -1)
        return RecordedReply(first, torch.tensor(tokens[first:]), features, prompt_length - first)

    def clear(self) -> None:
        self._slots.clear()

    def _note(self, batch: Batch, features: Tensor) -> None:
        if features.dtype == torch.bfloat16:
            halves = features.cpu().view(torch.uint16).numpy()
        else:  # NumPy rounds, as PyTorch would wake its threads beside the back end's
            halves = ((features.cpu().numpy().view("u4") + 0x8000) >> 16).astype("u2")
        tokens = batch.tokens.tolist()
        for span in map(Span._make, batch.spans.tolist()):
            if span.rows:
                rows = self._slots.setdefault(span.slot, [])
                own = range(span.first_row, span.first_row + span.rows)
                rows[span.first_position :] = [(tokens[i], halves[i].tobytes()) for i in own]
                end = len(rows) - (self._kept_rows or len(rows))
                for index in range(max(end - span.rows, 0), end):
                    rows[index] = rows[index][0], b""


class _TappedDecoder(Decoder):
    def __init__(
        self,
        layout: ModelLayout,
        binder: Binder,
        max_rows: int,
        taps: Sequence[int],
        note: Callable[[Batch, Tensor], None],
    ) -> None:
        blocks, self._rows = binder.taps([None] * len(taps), max_rows, layout.hidden_size)
        self._note = note
        super().__init__(layout, binder, list(map(Tap, taps, blocks)))

    def residuals(self, batch: Batch) -> Tensor:
        residuals: Tensor = super().residuals(batch)
        self._note(batch, self._rows(len(batch.tokens)))
        return residuals


@dataclass
class RunningRequests:
    """The requests that are under way. Each ends as a `RecordedReply`, under its number."""

    engine: Engine
    recorder: Recorder
    running: int = 0
    _done: queue.SimpleQueue[tuple[int, RecordedReply] | LeadoutError] = field(
        default_factory=queue.SimpleQueue
    )
    _hurry: threading.Event = field(default_factory=threading.Event)

    def start(self, number: int, prompt: Sequence[int], params: SamplingParams) -> None:
        tokens, ended = list(prompt), False

        def listen(update: Update | LeadoutError) -> None:
            nonlocal ended
            if ended:
                return
            if isinstance(update, LeadoutError):
                self._done.put(update)
                return
            tokens.extend(token.id for token in update.tokens)
            if ended := bool(update.finish or self._hurry.is_set()):
                try:
                    self._done.put((number, self.recorder.reply(tokens, len(prompt))))
                except Exception as error:  # the engine would only log it, and we would wait
                    self._done.put(LeadoutError(f"a reply could not be recorded: {error!r}"))

        request = Request(prompt=list(prompt), params=params, guard=GuardSettings(mode="off"))
        self.engine.submit(request, listen)
        self.running += 1

    def hurry(self) -> None:
        """Every reply ends with its next token. The engine goes on with them until it is closed."""
        self._hurry.set()

    def finished(self, seconds: float) -> Iterator[tuple[int, RecordedReply]]:
        """Those that have ended, waiting this long for the first."""
        while self.running:
            try:
                done = self._done.get(timeout=seconds)
            except queue.Empty:
                if not self.engine.alive:
                    raise LeadoutError("the engine stopped; the log above has the cause") from None
                return
            if isinstance(done, LeadoutError):
                raise done
            self.running, seconds = self.running - 1, 0
            yield done
