"""The routes, and the middleware around them."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from leadout.engine.interface import Engine, GuardEvent
from leadout.server.access_log import AccessLog
from leadout.server.dialects.base import GenerationBody, json_response
from leadout.server.dialects.chat import ChatBody
from leadout.server.dialects.completions import CompletionBody
from leadout.server.dialects.messages import MessagesBody
from leadout.server.dialects.responses import ResponsesBody
from leadout.server.dialects.tokens import DetokenizeBody, TokenizeBody
from leadout.server.failures import Failure
from leadout.server.generation import Generation
from leadout.server.guard import CALLER, Guard
from leadout.server.job import Job, Plan
from leadout.server.limits import MAX_BODY_BYTES
from leadout.server.metrics import Metrics
from leadout.server.notices import DROPPED_REASONING_HEADER, WITHOUT_EFFECT_HEADER, Notices
from leadout.server.page import FILES, STATUS_PATH, Page
from leadout.server.planner import Planner
from leadout.server.reply import Reply
from leadout.server.settings import ServerSettings

log = logging.getLogger(__name__)

Handler = Callable[[Request], Awaitable[Response]]


def create_app(settings: ServerSettings, engine: Engine) -> FastAPI:
    routes = _Routes(settings, engine)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for method, path, handler in (
        ("POST", "/v1/chat/completions", routes.generator(ChatBody)),
        ("POST", "/v1/completions", routes.generator(CompletionBody)),
        ("POST", "/v1/responses", routes.generator(ResponsesBody)),
        ("POST", "/v1/messages", routes.generator(MessagesBody)),
        ("POST", "/v1/messages/count_tokens", _blocking(routes.count_tokens)),
        ("POST", "/tokenize", _blocking(routes.tokenize)),
        ("POST", "/detokenize", _blocking(routes.detokenize)),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.model),
        ("GET", "/health", routes.health),
        ("GET", "/metrics", routes.metrics),
        ("GET", "/version", routes.version),
        ("GET", STATUS_PATH, routes.page.status),
        *(("GET", path, routes.page.file) for path in FILES),
    ):
        app.add_route(path, handler, [method])
    app.add_exception_handler(HTTPException, _no_such_route)
    # The last one added is the outermost. A browser's preflight carries no key.
    app.add_middleware(Guard, settings=settings)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[WITHOUT_EFFECT_HEADER, DROPPED_REASONING_HEADER],
        )
    if settings.log_requests:
        app.add_middleware(AccessLog, quiet_paths={STATUS_PATH, *settings.quiet_paths})
    return app


class _Routes:
    def __init__(self, settings: ServerSettings, engine: Engine) -> None:
        self._names = settings.served_model_names
        self._engine = engine
        self._planner = Planner(settings, engine.info)
        self._metrics = Metrics(engine, self._names[0])
        self._notices = Notices()
        self.page = Page(engine, self._names[0])
        self._created = int(time.time())

    def generator(self, dialect: type[GenerationBody]) -> Handler:
        def prepare(text: bytes, key: bytes) -> tuple[GenerationBody, Job, Plan]:
            body = dialect.read(text)
            job = body.job()
            return body, job, _salted(self._planner.plan(job), key, body.cache_salt)

        async def generate(request: Request) -> Response:
            arrived_at = time.monotonic()
            text = await _read_body(request)
            body, job, plan = await asyncio.to_thread(prepare, text, request.scope[CALLER])
            generation = Generation(plan, self._report)
            try:
                await asyncio.to_thread(generation.submit, self._engine)
                return Reply(
                    generation,
                    body.writer(plan, generation.usage),
                    stream=job.stream,
                    headers=self._notices.headers(plan),
                    metrics=self._metrics,
                    arrived_at=arrived_at,
                )
            except BaseException:
                generation.close()
                raise

        return generate

    def count_tokens(self, text: bytes) -> dict[str, Any]:
        return {"input_tokens": len(self._planner.tokenize(MessagesBody.read(text).job()))}

    def tokenize(self, text: bytes) -> dict[str, Any]:
        body, info = TokenizeBody.read(text), self._engine.info
        tokens = self._planner.tokenize(body.job())
        spell = info.tokenizer.inner.id_to_token
        return {
            "count": len(tokens),
            "max_model_len": info.max_model_len,
            "tokens": tokens,
            "token_strs": list(map(spell, tokens)) if body.return_token_strs else None,
        }

    def detokenize(self, text: bytes) -> dict[str, Any]:
        body = DetokenizeBody.read(text)
        self._planner.check_model(body.model)
        self._planner.check_tokens(body.tokens)
        return {"prompt": self._engine.info.tokenizer.decode(body.tokens)}

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self._names))})

    async def model(self, request: Request) -> Response:
        name = request.path_params["name"] or "/"
        self._planner.check_model(name)
        return json_response(self._card(name))

    async def health(self, request: Request) -> Response:
        if not self._engine.alive:
            raise Failure(503, "the engine has stopped")
        return Response()

    async def metrics(self, request: Request) -> Response:
        return Response(self._metrics.exposition(), media_type="text/plain; version=0.0.4")

    async def version(self, request: Request) -> Response:
        try:
            return json_response({"version": version("leadout")})
        except PackageNotFoundError:  # run from a checkout that was never installed
            return json_response({"version": "unknown"})

    def _report(self, event: GuardEvent) -> None:
        self._metrics.count(event)
        if event.cause == "budget":  # someone asked for it, so it is no cause for alarm
            log.info("%s", event)
        else:
            log.warning("%s", event)
            self.page.note(event)

    def _card(self, name: str) -> dict[str, Any]:
        # The Hub's cache keeps a commit in models--OWNER--NAME/snapshots/COMMIT.
        folder = self._engine.info.folder
        repository = folder.parent.parent.name
        from_hub = folder.parent.name == "snapshots" and repository.startswith("models--")
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "leadout",
            "root": "/".join(repository.split("--")[1:]) if from_hub else self._names[0],
            "revision": folder.name if from_hub else None,
            "max_model_len": self._engine.info.max_model_len,
        }


def _salted(plan: Plan, key: bytes, cache_salt: str) -> Plan:
    """A cache hit shows in the usage and in the time, so it would confirm a guessed prompt."""
    # Digests have one length, so no key and salt can spell another pair.
    salt = hashlib.sha256(key).digest() + hashlib.sha256(cache_salt.encode()).digest()
    prompts = [
        replace(prompt, request=replace(prompt.request, cache_salt=salt)) for prompt in plan.prompts
    ]
    return replace(plan, prompts=prompts)


def _blocking(answer: Callable[[bytes], dict[str, Any]]) -> Handler:
    async def handle(request: Request) -> Response:
        return json_response(await asyncio.to_thread(answer, await _read_body(request)))

    return handle


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    declared = int(request.headers.get("content-length", 0))
    if declared <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise Failure(413, f"the request body exceeds the limit of {MAX_BODY_BYTES // 2**20} MiB")
    return bytes(body)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    raise Failure(error.status_code, f"{request.method} {request.url.path:.200} is not served here")
