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
from leadout.server.protocols.base import Writer, json_response
from leadout.server.recall import Recall
from leadout.server.requests import ChoiceStep, whole_choices
from leadout.server.summary import summary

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
        on_end: Callable[[Generation], None],
    ) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer
        self._recall = recall
        self._stream = stream
        self._notices = headers
        self._on_end = on_end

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
            self._on_end(self._generation)
            scope[NOTE] = summary(self._generation)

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
        sent = self._writer.sent(reply)
        return await self._written(steps, lambda: json_response(sent, headers=self._notices))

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
            last = writer.fail(Failure.of(error, self._generation.origin.id))
        if not self._generation.finished:
            await self._recall.keep_unfinished(writer)
        await write(last, more=False)

    async def _written(self, steps: list[ChoiceStep], write: Callable[[], Written]) -> Written:
        """Writing out the scores of a long prompt would hold up every other connection."""
        is_slow = any(step.prompt_logprobs for step in steps)
        return await asyncio.to_thread(write) if is_slow else write()
