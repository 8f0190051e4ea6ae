"""Running a prepared request, and handing its updates from the engine's thread to the loop."""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from leadout.chat.parser import ReplyParser
from leadout.chat.parts import Part, joined
from leadout.engine.interface import Engine, Finish, GuardEvent, Status, Update
from leadout.errors import LeadoutError, OverloadedError
from leadout.server.requests import ChoiceStep, Ending, Origin, PreparedRequest, Round, Usage

# Proxies and clients drop a silent connection, and a long prefill is silent for minutes.
KEEP_ALIVE_SECONDS = 5.0
# A reply pauses when its client is this many tokens behind, until it is only this many.
_PAUSE_TOKENS, _RESUME_TOKENS = 4096, 256
# What a client has not read takes memory, so its reply ends if it takes nothing for this long.
_STALL_SECONDS = 60
# Writing a batch holds up every other connection.
_BATCH_TOKENS = 256


class Generation:
    """Made and used on the event loop, except for `submit`. Its owner must `close` it."""

    def __init__(
        self, prepared: PreparedRequest, origin: Origin, report: Callable[[GuardEvent], None]
    ) -> None:
        """`report` hears of each event at once, as clients tend to hang up on a loop."""
        self.prepared, self.origin = prepared, origin
        # Those of the choices that have not ended are also in `_unfinished`.
        self.statuses = [Status() for _ in range(prepared.choices)]
        self._unfinished = dict(enumerate(self.statuses))
        self.usage = Usage(prepared.prompt_tokens)
        self.endings: list[Ending] = []
        # On the clock of `time.monotonic`.
        self.first_token_at: float | None = None
        # The seconds between one choice's consecutive updates.
        self.update_gaps = array("f")
        self._updated_at: dict[int, float] = {}
        self._parsers = [
            ReplyParser(prompt.syntax) for prompt in prepared.prompts for _ in range(prepared.n)
        ]
        self._report = report
        self._events = [
            [prompt.event] if prompt.event else []
            for prompt in prepared.prompts
            for _ in range(prepared.n)
        ]
        for prompt in prepared.prompts:
            if prompt.event:
                report(prompt.event)
        self._loop = asyncio.get_running_loop()
        self._inbox = deque[tuple[int, Update | LeadoutError]]()
        # The engine's thread writes these two, and the loop `usage`.
        self._generated, self._paused = 0, False
        self._last_read_at = time.monotonic()
        self._wake = asyncio.Event()
        self._cancels: list[Callable[[], None]] = []
        self._timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._tick)
        self._closed = False
        # What ended it before its choices had, unless its client left.
        self.error: LeadoutError | None = None

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def phase(self) -> Literal["waiting", "restoring", "prefill", "reasoning", "answer"]:
        """Of the first choice that has not ended."""
        choice, status = next(iter(self._unfinished.items()))
        if choice not in self._updated_at or status.place != "running":
            return "prefill" if status.place == "running" else status.place
        return "reasoning" if self._parsers[choice].thinking else "answer"

    @property
    def admitted_at(self) -> float | None:
        return min(filter(None, (status.admitted_at for status in self.statuses)), default=None)

    @property
    def prompt_statuses(self) -> list[tuple[Status, int]]:
        """For each prompt, that of its first choice, and its length."""
        firsts = range(0, self.prepared.choices, self.prepared.n)
        return [(self.statuses[first], len(self.prepared.prompt_of(first))) for first in firsts]

    def ask_for_answer(self) -> bool:
        """Whether any choice is reasoning, or may yet begin to."""
        asked = False
        for choice, status in self._unfinished.items():
            may_think = self.prepared.prompts[choice // self.prepared.n].request.reasoning
            if may_think and (choice not in self._updated_at or self._parsers[choice].thinking):
                asked = status.wants_answer = True
        return asked

    def end(self, error: LeadoutError) -> None:
        """Its client gets what it has not read yet, and then the error."""
        self._cancel()
        self._receive(0, error)

    def submit(self, engine: Engine, priority: int) -> None:
        """Queue one engine request for each choice. Compiling a grammar makes this slow."""
        for choice in range(self.prepared.choices):
            request = replace(
                self.prepared.prompts[choice // self.prepared.n].request,
                owner=self.origin.key.name.encode(),
                priority=priority,
                id=self.origin.id,
                status=self.statuses[choice],
                choices=self.prepared.choices,
                is_extra_choice=choice > 0,
                is_paused=self._is_paused,
            )
            seed, offset = request.params.seed, choice % self.prepared.n
            if seed is not None and offset:
                params = replace(request.params, seed=(seed + offset) % 2**64)
                request = replace(request, params=params)
            self._cancels.append(engine.submit(request, partial(self._listen, choice)))

    def close(self) -> None:
        """Cancel whatever still runs, and end `batches`."""
        self._closed = True
        self._timer.cancel()
        self._wake.set()
        self._cancel()

    async def batches(self) -> AsyncIterator[list[ChoiceStep]]:
        """The steps that came since the last batch. An empty batch asks for a keep-alive."""
        while not self.finished:
            await (asyncio.sleep(0) if self._inbox else self._wake.wait())
            self._wake.clear()
            if self._closed:
                return
            self._last_read_at = time.monotonic()
            steps: list[ChoiceStep] = []
            enough = self.usage.completion_tokens + _BATCH_TOKENS
            while self._inbox and self.usage.completion_tokens < enough:
                choice, update = self._inbox.popleft()
                if isinstance(update, LeadoutError):
                    self.error = update
                    if steps:
                        yield steps
                    raise update
                steps.append(self._step(choice, update))
            yield steps

    def _cancel(self) -> None:
        while self._cancels:
            self._cancels.pop()()

    def _is_paused(self) -> bool:
        behind = self._generated - self.usage.completion_tokens
        self._paused = behind > (_RESUME_TOKENS if self._paused else _PAUSE_TOKENS)
        return self._paused

    def _listen(self, choice: int, update: Update | LeadoutError) -> None:
        if isinstance(update, Update):
            self._generated += len(update.tokens)
            now = time.monotonic()
            if choice in self._updated_at:
                self.update_gaps.append(now - self._updated_at[choice])
            self._updated_at[choice] = now
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            self._loop.call_soon_threadsafe(self._receive, choice, update)

    def _receive(self, choice: int, update: Update | LeadoutError) -> None:
        self._inbox.append((choice, update))
        self._wake.set()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._tick)
        self._wake.set()
        if not self._inbox:
            self._last_read_at = time.monotonic()
        elif time.monotonic() - self._last_read_at > _STALL_SECONDS:
            self._inbox.clear()
            self.end(OverloadedError(f"the client read nothing for {_STALL_SECONDS} seconds"))

    def _step(self, choice: int, update: Update) -> ChoiceStep:
        if self.first_token_at is None:
            self.first_token_at = time.monotonic()
        parser = self._parsers[choice]
        released: list[list[Part]] = []
        for token in update.tokens:
            was_thinking = parser.thinking
            released.append(parser.feed(token))
            self.usage.reasoning_tokens += was_thinking or parser.thinking
            if token.event:
                self._events[choice].append(token.event)
                self._report(token.event)
        self.usage.completion_tokens += len(update.tokens)
        if choice % self.prepared.n == 0:
            self.usage.cached_tokens += update.cached_tokens
        ending = None
        if finish := update.finish:
            cut_short = finish.reason == "length" or finish.stop_reason is not None
            released[-1] += parser.finish(cut_short=cut_short)
            ending = self._end(choice, finish)
        parts = [part for each in released for part in each]
        rounds = [Round(update.drafted, list(zip(update.tokens, released, strict=True)))]
        parts = joined(parts) if parts[1:] else parts
        return ChoiceStep(choice, parts, update.tokens, rounds, ending, update.prompt_logprobs)

    def _end(self, choice: int, finish: Finish) -> Ending:
        called = finish.reason == "stop" and self._parsers[choice].called_tools
        ending = Ending("tool_calls" if called else finish.reason, finish, self._events[choice])
        self.endings.append(ending)
        del self._unfinished[choice]
        self.usage.add(finish)
        return ending
