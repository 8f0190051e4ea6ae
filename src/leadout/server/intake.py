"""Reading requests and preparing them on other threads, so that large ones hold up nobody else."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from leadout.errors import OverloadedError
from leadout.server.failures import Failure
from leadout.server.limits import MAX_BODY_BYTES, MAX_COMMAS

Result = TypeVar("Result")

# Each holds its body while it waits.
_MOST_WAITING = 16


class Lane:
    """Work above a size takes turns, and is dropped if its client leaves before its turn.

    That bounds the memory and the threads that large requests take. Small ones never wait for them.
    """

    def __init__(self, large_size: int) -> None:
        self._large_size = large_size
        self._turn = asyncio.Lock()
        self._waiting = 0

    async def run(self, request: Request, size: int, work: Callable[[], Result]) -> Result:
        """The request's body must have been read."""
        if size < self._large_size:
            return await asyncio.to_thread(work)
        if self._waiting >= _MOST_WAITING:
            raise OverloadedError(f"{_MOST_WAITING} large requests are waiting; try again later")
        self._waiting += 1
        try:
            async with self._turn:
                if await request.is_disconnected():
                    raise ClientDisconnect
                return await asyncio.to_thread(work)
        finally:
            self._waiting -= 1


async def read_body(request: Request) -> bytes:
    body = bytearray()
    declared = int(request.headers.get("content-length", 0))
    if declared <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise Failure(413, f"the request body exceeds the limit of {MAX_BODY_BYTES // 2**20} MiB")
    if body.count(b",") > MAX_COMMAS:
        raise Failure(413, f"the request body exceeds the limit of {MAX_COMMAS:,} values or commas")
    return bytes(body)
