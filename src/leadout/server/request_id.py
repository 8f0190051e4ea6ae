"""The id that a request has in its reply's headers, in the log and in `/requests`."""

import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# The key of the ASGI scope that holds it.
REQUEST_ID = "leadout.request_id"
# OpenAI's SDKs read the first, and Anthropic's the second.
ID_HEADERS = ("x-request-id", "request-id")

# It goes into log lines and paths as it is.
_USABLE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:=@+-]{0,127}")


class RequestIds:
    """It takes the client's id if that is usable, and otherwise makes one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(ID_HEADERS[0], "")
        own = scope[REQUEST_ID] = given if _USABLE.fullmatch(given) else secrets.token_hex(6)
        added = [(name.encode(), own.encode()) for name in ID_HEADERS]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *added]}
            await send(message)

        await self._app(scope, receive, send_with_id)
