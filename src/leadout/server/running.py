"""`/requests`: seeing the requests that run or wait, and ending them. It shows no text."""

import time
from typing import Any

from fastapi import Request, Response

from leadout.server.failures import Failure
from leadout.server.generation import Generation
from leadout.server.keys import CALLER, Key
from leadout.server.protocols.base import json_response

REQUESTS_PATH = "/requests"


class Running:
    """Only the event loop uses it."""

    def __init__(self) -> None:
        self._generations: dict[Generation, None] = {}

    def add(self, generation: Generation) -> None:
        self._generations[generation] = None

    def remove(self, generation: Generation) -> None:
        self._generations.pop(generation, None)

    async def listing(self, request: Request) -> Response:
        shown = list(map(_described, self._visible(request.scope[CALLER])))
        return json_response({"requests": shown}, headers={"cache-control": "no-store"})

    async def end(self, request: Request) -> Response:
        caller = request.scope[CALLER]
        # SDKs send a request again after a 408, a 409, a 429 or a server's error.
        ended = Failure(410, f"the request was ended by {caller.name}", code="request_ended")
        for generation in self._named(request):
            generation.end(ended)
        return json_response({"id": request.path_params["id"], "ended": True})

    async def answer(self, request: Request) -> Response:
        if not [each for each in self._named(request) if each.ask_for_answer()]:
            raise Failure(409, "that request has no reasoning left to close", code="not_reasoning")
        return json_response({"id": request.path_params["id"], "answering": True})

    def _visible(self, caller: Key) -> list[Generation]:
        running = (each for each in self._generations if not each.finished)
        return [each for each in running if caller.sees(each.origin.key)]

    def _named(self, request: Request) -> list[Generation]:
        """Clients choose ids, so several requests may have one. Another key's is as unknown."""
        wanted, name = request.path_params["id"], request.query_params.get("key")
        found = [
            each
            for each in self._visible(request.scope[CALLER])
            if each.origin.id == wanted and name in (None, each.origin.key.name)
        ]
        if not found:
            raise Failure(404, "no request with that id is running", code="request_not_found")
        if len(names := sorted({each.origin.key.name for each in found})) > 1:
            raise Failure(409, f"{' and '.join(names)} both use that id; add ?key=NAME")
        return found


def _described(generation: Generation) -> dict[str, Any]:
    usage, origin, now = generation.usage, generation.origin, time.monotonic()
    prompts = generation.prompt_statuses
    cached = sum(status.cached_tokens or 0 for status, _ in prompts)
    computed = sum(min(status.computed_tokens, length) for status, length in prompts)
    tokens, since = max(computed - cached, 0), generation.admitted_at
    if generation.first_token_at is not None:
        tokens, since = usage.completion_tokens - 1, generation.first_token_at
        cached, computed = usage.cached_tokens, usage.prompt_tokens
    return {
        "id": origin.id,
        "key": origin.key.name,
        "age_seconds": round(now - origin.arrived_at, 3),
        "phase": generation.phase,
        "choices": generation.prepared.choices,
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": cached,
        "computed_tokens": computed,
        "completion_tokens": usage.completion_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "tokens_per_second": round(tokens / (now - since), 1) if since and tokens else None,
    }
