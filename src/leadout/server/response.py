"""Sending a generation to its client, whole or as a stream, for as long as the client is there."""

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from leadout.server.access_log import NOTE
from leadout.server.failures import Failure
from leadout.server.generation import KEEP_ALIVE_SECONDS, Generation
from leadout.server.metrics import Metrics
from leadout.server.protocols.base import Writer, json_response
from leadout.server.recall import Recall
from leadout.server.requests import ChoiceStep, whole_choices

Written = TypeVar("Written")

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class GenerationResponse(Response):
    """Owns a submitted generation, and closes it however the exchange ends."""

    def __init__(
        self,
        generation: Generation,
        writer: Writer,
        recall: Recall,
        *,
        stream: bool,
        headers: Mapping[str, str],
        metrics: Metrics,
        arrived_at: float,
    ) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer
        self._recall = recall
        self._stream = stream
        self._notices = headers
        self._metrics = metrics
        self._arrived_at = arrived_at

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._close_on_disconnect(receive))
        try:
            if self._stream:
                await self._send_stream(send)
            elif response := await self._whole():
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.close()
            self._metrics.record(self._generation, self._arrived_at)
            scope[NOTE] = self._summary()

    async def _close_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.close()

    async def _whole(self) -> Response | None:
        steps: list[ChoiceStep] = []
        async for batch in self._generation.batches():
            steps += batch
        if not self._generation.finished:
            return None
        reply = await self._written(steps, lambda: self._writer.whole(whole_choices(steps)))
        reply |= await self._recall.keep(steps, self._writer)
        return await self._written(steps, lambda: json_response(reply, headers=self._notices))

    async def _send_stream(self, send: Send) -> None:
        writer = self._writer
        headers = [
            (k.encode(), v.encode()) for k, v in {**_STREAM_HEADERS, **self._notices}.items()
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

        async def write(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        try:
            await write(writer.start())
            written_at = time.monotonic()
            async for batch in self._generation.batches():
                text = await self._written(batch, partial("".join, map(writer.step, batch)))
                await self._recall.keep(batch, writer)
                # A parser may hold back a long text, such as the input of a custom tool.
                if text or not batch or time.monotonic() - written_at > KEEP_ALIVE_SECONDS:
                    await write(text or writer.keep_alive())
                    written_at = time.monotonic()
            last = writer.end() if self._generation.finished else ""
        except Exception as error:  # SDKs take a stream that merely stops for a finished one
            last = writer.fail(Failure.of(error))
        if not self._generation.finished:
            await self._recall.keep_unfinished(writer)
        await write(last, more=False)

    async def _written(self, steps: list[ChoiceStep], write: Callable[[], Written]) -> Written:
        """Writing out the scores of a long prompt would hold up every other connection."""
        is_slow = any(step.prompt_logprobs for step in steps)
        return await asyncio.to_thread(write) if is_slow else write()

    def _summary(self) -> str:
        generation, usage = self._generation, self._generation.usage
        # The engine tells what was cached with the first token.
        cached = "" if generation.first_token_at is None else f" ({usage.cached_tokens} cached)"
        summary = (
            f"{usage.prompt_tokens} prompt tokens{cached}, {usage.completion_tokens} generated"
        )
        if restored := generation.prepared.turns_restored:
            summary += f", {restored} turns restored"
        if not generation.finished:
            return summary + ", unfinished"
        # On the engine's clock, since a short reply may reach this thread all at once.
        finishes = [ending.finish for ending in generation.endings]
        later_tokens = sum(finish.completion_tokens - 1 for finish in finishes)
        if later_tokens and (seconds := sum(finish.decode_seconds for finish in finishes)):
            summary += f" at {later_tokens / seconds:.1f} tok/s"
        if (drafts := usage.speculation.total()).drafted:
            summary += f", {drafts.accepted} of {drafts.drafted} drafts accepted"
        return summary
