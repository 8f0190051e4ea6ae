"""Running a prepared request, and handing its updates from the engine's thread to the loop."""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from leadout.chat.parser import ReplyParser
from leadout.chat.parts import Part, joined
from leadout.engine.interface import Engine, Finish, GuardEvent, Update
from leadout.errors import LeadoutError, OverloadedError
from leadout.server.requests import ChoiceStep, Ending, PreparedRequest, Round, Usage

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

    def __init__(self, prepared: PreparedRequest, report: Callable[[GuardEvent], None]) -> None:
        """`report` hears of each event at once, as clients tend to hang up on a loop."""
        self.prepared = prepared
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

    @property
    def finished(self) -> bool:
        return len(self.endings) == self.prepared.choices

    def submit(self, engine: Engine) -> None:
        """Queue one engine request for each choice. Compiling a grammar makes this slow."""
        for choice in range(self.prepared.choices):
            request = self.prepared.prompts[choice // self.prepared.n].request
            request = replace(request, choices=self.prepared.choices, is_extra_choice=choice > 0)
            request = replace(request, is_paused=self._is_paused)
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
            self._cancel()
            self._inbox.clear()
            stalled = OverloadedError(f"the client read nothing for {_STALL_SECONDS} seconds")
            self._inbox.append((0, stalled))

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
        self.usage.add_speculation(finish.speculation)
        return ending
