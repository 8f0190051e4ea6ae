"""Reading requests and preparing them on other threads, so that large ones hold up nobody else."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from leadout.errors import OverloadedError
from leadout.server.compression import inflated
from leadout.server.failures import Failure
from leadout.server.limits import MAX_BODY_BYTES, MAX_COMMAS

Result = TypeVar("Result")

# Each request holds its body while it waits.
_MOST_WAITING_BYTES = 8 * MAX_BODY_BYTES


class OutgrownError(Exception):
    """Work that began as small has turned out to be large."""


class Lane:
    """Work above a size takes turns, and is dropped if its client leaves before its turn.

    That bounds the memory and the threads that large requests take. Small ones never wait for them.
    """

    def __init__(self, large_size: int) -> None:
        self._large_size = large_size
        self._turn = asyncio.Lock()
        self._waiting_bytes = 0

    async def run(
        self, request: Request, body: bytes, size: int, work: Callable[[], Result]
    ) -> Result:
        if size < self._large_size:
            return await asyncio.to_thread(work)
        if self._waiting_bytes + len(body) > _MOST_WAITING_BYTES:
            raise OverloadedError("too many large requests are waiting; try again later")
        self._waiting_bytes += len(body)
        try:
            async with self._turn:
                if await request.is_disconnected():
                    raise ClientDisconnect
                return await asyncio.to_thread(work)
        finally:
            self._waiting_bytes -= len(body)

    async def run_growing(
        self, request: Request, body: bytes, work: Callable[[float], Result]
    ) -> Result:
        """For a body that may stand for much more than it holds.

        `work` is told how many bytes it may add, and raises `OutgrownError` beyond that.
        """
        if (allowance := self._large_size - len(body)) > 0:
            with suppress(OutgrownError):
                return await asyncio.to_thread(work, allowance)
        return await self.run(request, body, self._large_size, partial(work, math.inf))


async def read_body(request: Request, lane: Lane) -> bytes:
    """`lane` inflates it, if it is compressed. The limits hold before and after that."""
    _check_size(int(request.headers.get("content-length", 0)))
    received = bytearray()
    async for chunk in request.stream():
        received += chunk
        _check_size(len(received))
    body = bytes(received)
    if (encoding := request.headers.get("content-encoding", "").lower()) not in ("", "identity"):
        body = await lane.run_growing(request, body, partial(_inflate, body, encoding))
    if body.count(b",") > MAX_COMMAS:
        raise Failure(413, f"the request body exceeds the limit of {MAX_COMMAS:,} values or commas")
    return body


def _inflate(body: bytes, encoding: str, allowance: float) -> bytes:
    text = inflated(body, encoding, int(min(allowance, MAX_BODY_BYTES)) + 1)
    if len(text) > allowance:
        raise OutgrownError
    _check_size(len(text))
    return text


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Failure(413, f"the request body exceeds the limit of {MAX_BODY_BYTES // 2**20} MiB")
