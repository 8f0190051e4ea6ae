"""One log line for each request, written when its reply has ended."""

import logging
import time
from collections.abc import Collection
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from leadout.server.keys import ANYONE, CALLER
from leadout.server.request_id import REQUEST_ID

log = logging.getLogger(__name__)

# The key of the ASGI scope under which a handler may leave the rest of its line.
NOTE = "leadout.note"
# nginx's status for a client that left before any reply.
_CLIENT_LEFT = 499


class AccessLog:
    def __init__(self, app: ASGIApp, quiet_paths: Collection[str]) -> None:
        self._app = app
        self._quiet_paths = quiet_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self._quiet_paths:
            await self._app(scope, receive, send)
            return
        status, started = _CLIENT_LEFT, time.monotonic()

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            key = scope.get(CALLER, ANYONE)
            log.info(
                "[%s] %s %s %d in %.2f s%s%s",
                scope[REQUEST_ID],
                scope["method"],
                quote(scope["path"][:200]),
                status,
                time.monotonic() - started,
                "" if key is ANYONE else f", key {key.name}",
                f": {scope[NOTE]}" if NOTE in scope else "",
            )
