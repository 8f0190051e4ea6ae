"""HTTP. Every failure becomes one message, which holds no secret and no control character."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import httpx

from leadout.errors import LeadoutError
from leadout.tools.bench.endpoint import Endpoint
from leadout.tools.bench.reply import TimedReply, decode
from leadout.tools.bench.text import masked, printable

MAX_RESPONSE_BYTES = 256 * 2**20
_CONNECT_SECONDS = 10.0
_SIDE_ROUTE_SECONDS = 60.0


class UnusableServerError(LeadoutError):
    """No further request can succeed."""


class FailedRequestError(LeadoutError):
    """One request failed. The next may not."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, endpoint: Endpoint, timeout_seconds: float) -> None:
        self.endpoint = endpoint
        self._timeout_seconds = timeout_seconds
        # A compressed stream is buffered, and so is timed wrongly.
        headers = {"Accept-Encoding": "identity", "Content-Type": "application/json"}
        if endpoint.key:
            headers["Authorization"] = f"Bearer {endpoint.key}"
        self._http = httpx.AsyncClient(
            headers=headers,
            auth=endpoint.login,
            params=endpoint.query,
            # A server may close an idle connection just as it is reused, which would cost a sample.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not endpoint.is_loopback,
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def fetch(
        self, url: str, body: Mapping[str, Any] | None = None, method: str = ""
    ) -> bytes:
        seconds = min(self._timeout_seconds, _SIDE_ROUTE_SECONDS)
        async with self._open(url, body, seconds, method) as response:
            return await _read(response)

    async def optional(self, path: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The JSON object at a route that only some servers have, or else an empty one."""
        try:
            answer = decode(await self.fetch(self.endpoint.root + path, body))
        except (LeadoutError, ValueError):
            return {}
        return answer if isinstance(answer, dict) else {}

    async def time_unstreamed(self, body: Mapping[str, Any]) -> float:
        """The seconds of a chat request whose reply is of no interest."""
        clock, url = asyncio.get_running_loop().time, f"{self.endpoint.api}/chat/completions"
        sent_at = clock()
        async with self._open(url, body, self._timeout_seconds) as response:
            await _read(response)
        return clock() - sent_at

    async def chat(self, body: Mapping[str, Any]) -> TimedReply:
        """Only a reply that was streamed to its end is returned."""
        reply, clock = TimedReply(), asyncio.get_running_loop().time
        url = f"{self.endpoint.api}/chat/completions"
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        sent_at = clock()
        async with (
            self._open(url, body, self._timeout_seconds) as response,
            aclosing(_events(response)) as events,
        ):
            if "json" in response.headers.get("content-type", ""):
                raise FailedRequestError(
                    f"the server did not stream its reply: {self._quote(await _read(response))}"
                )
            names = response.headers.get("x-leadout-without-effect", "")
            reply.without_effect = names.replace(",", " ").split()
            async for data, arrived_at in events:
                if data == b"[DONE]":
                    break
                self._add(reply, data, arrived_at - sent_at)
            reply.ended_at = clock() - sent_at
        if reply.finish_reason is None:
            raise FailedRequestError("the stream was cut off before the reply ended")
        if reply.finish_reason in ("abort", "error"):
            raise FailedRequestError(f"the server ended the reply with {reply.finish_reason!r}")
        return reply

    def _add(self, reply: TimedReply, data: bytes, now: float) -> None:
        try:
            event = decode(data)
            if isinstance(event, dict) and (event.get("error") or "message" in event):
                raise FailedRequestError(f"the stream ended in an error: {self._quote(data)}")
            reply.add(event, now)
        except ValueError:
            raise FailedRequestError(
                f"the stream was cut off, or is not a chat completion: {self._quote(data)}"
            ) from None

    @asynccontextmanager
    async def _open(
        self, url: str, body: Mapping[str, Any] | None, seconds: float, method: str = ""
    ) -> AsyncIterator[httpx.Response]:
        usual, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        method = method or usual
        timeout = httpx.Timeout(seconds, connect=_CONNECT_SECONDS)
        try:
            async with self._http.stream(method, url, content=content, timeout=timeout) as response:
                if not response.is_success:
                    raise self._refusal(url, response.status_code, await _read(response))
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise UnusableServerError(
                f"cannot connect to {self.endpoint.root} ({self._cause(error)}); "
                "check that the server is running, and the URL's scheme and port"
            ) from None
        except httpx.TimeoutException:
            remedy = "; raise --timeout if it is only slow" * (seconds == self._timeout_seconds)
            raise FailedRequestError(f"{url} was silent for {seconds:g} s{remedy}") from None
        except httpx.HTTPError as error:
            raise FailedRequestError(
                f"the connection was cut off before the reply ended ({self._cause(error)})"
            ) from None

    def _refusal(self, url: str, status: int, body: bytes) -> LeadoutError:
        if status not in (401, 403):
            return FailedRequestError(f"{url} answered HTTP {status}: {self._quote(body)}", status)
        problem = "refused the key" if self.endpoint.key or self.endpoint.login else "needs a key"
        return UnusableServerError(
            f"{url} {problem} (HTTP {status}); give the server's key with --api-key"
        )

    def _quote(self, body: bytes) -> str:
        """The message in an error's body, in the shapes that servers use, or else the body."""
        text = body.decode(errors="replace")
        try:
            message = decode(body)
        except ValueError:
            message = text
        for name in ("error", "message", "detail"):
            message = message.get(name, message) if isinstance(message, dict) else message
        return self._shown(message if isinstance(message, str) else text) or "(no message)"

    def _cause(self, error: BaseException) -> str:
        """The innermost message, since httpx hides a refusal behind "All attempts failed"."""
        message = "timed out" if isinstance(error, httpx.TimeoutException) else "closed"
        inner: BaseException | None = error
        while inner is not None and not isinstance(inner, asyncio.CancelledError):
            if isinstance(inner, ConnectionRefusedError):
                return "connection refused"
            if isinstance(inner, BaseExceptionGroup):
                inner = inner.exceptions[0]
                continue
            message = str(inner) or message
            inner = inner.__cause__ or inner.__context__
        return self._shown(message)

    def _shown(self, text: str) -> str:
        return printable(masked(text[:10_000], self.endpoint.secrets), 300)


async def _pieces(response: httpx.Response) -> AsyncIterator[bytes]:
    size = 0
    async for piece in response.aiter_bytes():
        if (size := size + len(piece)) > MAX_RESPONSE_BYTES:
            raise FailedRequestError(f"the response is over {MAX_RESPONSE_BYTES // 2**20} MiB")
        yield piece


async def _read(response: httpx.Response) -> bytes:
    return b"".join([piece async for piece in _pieces(response)])


async def _events(response: httpx.Response) -> AsyncGenerator[tuple[bytes, float], None]:
    """Each event's data, and when its last byte arrived.

    httpx's own `aiter_lines` also splits at U+2028 and U+0085, which JSON strings may hold.
    """
    clock, pending = asyncio.get_running_loop().time, bytearray()
    async for piece in _pieces(response):
        arrived_at = clock()
        pending += piece
        if b"\n" not in piece:
            continue
        *lines, pending = pending.split(b"\n")
        for line in lines:
            name, _, data = bytes(line).partition(b":")
            # Older builds of llama-server send a failure as a line named `error`.
            if name in (b"data", b"error") and data.strip():
                yield data.strip(), arrived_at
