"""What clients meet while the model loads."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from leadout.server.failures import Failure
from leadout.server.protocols.base import json_response
from leadout.server.protocols.errors import openai_error

_POLL_SECONDS = 0.05


class Lobby:
    """`/health` says at once that the server is not ready. Other requests wait until it is."""

    def __init__(self) -> None:
        # Both are set from the thread that loads.
        self.app: ASGIApp | None = None
        self.is_closed = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        while self.app is None and not self.is_closed and scope["path"] != "/health":
            await asyncio.sleep(_POLL_SECONDS)
        reason = "the model was not loaded" if self.is_closed else "the model is loading"
        app = self.app or json_response(
            openai_error(Failure(503, reason)), 503, {"retry-after": "1"}
        )
        await app(scope, receive, send)
