"""Who may use the server, and how a failure reaches a client in its own protocol."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from leadout.server.access_log import NOTE
from leadout.server.failures import Failure
from leadout.server.hosts import OwnNames, is_allowed
from leadout.server.keys import ANYONE, CALLER, Key
from leadout.server.page import FILES
from leadout.server.protocols.base import json_response
from leadout.server.protocols.errors import anthropic_error, openai_error
from leadout.server.request_id import REQUEST_ID
from leadout.server.settings import ServerSettings

_OPEN_PATHS = frozenset({"/health", *FILES})
_FAILURE_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class Authentication:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._keys = settings.keys
        self._settings = settings
        self._own_names = OwnNames(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        try:
            if scope["path"] not in _OPEN_PATHS:
                self._check_page(scope["method"], headers)
                scope[CALLER] = self._matching_key(headers)
            await self._app(scope, receive, send)
        except ClientDisconnect:
            return
        except Exception as error:
            failure = Failure.of(error, scope[REQUEST_ID])
            scope[NOTE] = failure.for_log()
            anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in headers
            body = anthropic_error(failure) if anthropic else openai_error(failure)
            response = json_response(body, failure.status, _FAILURE_HEADERS.get(failure.status))
            await response(scope, receive, send)

    def _matching_key(self, headers: Headers) -> Key:
        if not self._keys:
            return ANYONE
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        for offer in offered:
            for key in self._keys:
                if hmac.compare_digest(offer.strip().encode("latin-1"), key.secret.encode()):
                    return key
        raise Failure(
            401,
            "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
            code="invalid_api_key",
        )

    def _check_page(self, method: str, headers: Headers) -> None:
        """Browsers send some cross-site requests without asking, so CORS is not enough."""
        origin, host = headers.get("origin"), headers.get("host")
        if is_allowed(origin, self._settings):
            return
        if origin is not None and not _is_of(origin, host):
            raise Failure(
                403,
                f"pages from {origin:.200} may not use this server; "
                "allow them with --allowed-origins",
            )
        # A browser leaves out the origin only when a page reads from its own host.
        may_be_page = origin is not None or method in ("GET", "HEAD")
        if may_be_page and host and not self._keys and host not in self._own_names:
            raise Failure(
                403,
                f"without an API key, this server does not answer under the name {host:.200}; "
                "use its address, set --api-key, or list its URL in --allowed-origins",
            )


def _is_of(origin: str, host: str | None) -> bool:
    try:
        page = urlsplit(origin)
    except ValueError:
        return False
    return page.netloc == host and bool(page.hostname)
