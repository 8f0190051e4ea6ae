"""The routes, and the middleware around them."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from leadout.checkpoints.hub_cache import snapshot_at
from leadout.engine.interface import Engine, GuardEvent
from leadout.server.access_log import AccessLog
from leadout.server.auth import Authentication
from leadout.server.failures import Failure
from leadout.server.generation import Generation
from leadout.server.hosts import local_origins
from leadout.server.intake import Lane, read_body
from leadout.server.keys import CALLER
from leadout.server.metrics import Metrics
from leadout.server.notices import (
    DROPPED_REASONING_HEADER,
    RESTORED_HEADER,
    WITHOUT_EFFECT_HEADER,
    Notices,
)
from leadout.server.page import FILES, STATUS_PATH, Page
from leadout.server.paths import route_path
from leadout.server.preprocessing import Preprocessor
from leadout.server.protocols.base import GenerationBody, PromptBody, json_response
from leadout.server.protocols.chat import ChatBody
from leadout.server.protocols.completions import CompletionBody
from leadout.server.protocols.encrypted import with_encrypted_content
from leadout.server.protocols.llama_cpp import InfillBody, NativeCompletionBody
from leadout.server.protocols.messages import MessagesBody
from leadout.server.protocols.responses import ResponsesBody
from leadout.server.protocols.tokens import DetokenizeBody, TemplateBody, TokenizeBody
from leadout.server.recall import Recall
from leadout.server.request_id import ID_HEADERS, REQUEST_ID, RequestIds
from leadout.server.requests import Origin, PreparedRequest
from leadout.server.response import GenerationResponse
from leadout.server.running import REQUESTS_PATH, Running
from leadout.server.settings import ServerSettings
from leadout.server.store.responses import Responses
from leadout.server.store.shelf import Shelf, Store
from leadout.server.unserved import no_such_route
from leadout.version import VERSION, commit, full_version

log = logging.getLogger(__name__)

Handler = Callable[[Request], Awaitable[Response]]
Prompting = TypeVar("Prompting", bound=PromptBody)

# Either takes about a fifth of a second to prepare.
_LARGE_BODY_BYTES = 2**19
_LARGE_GRAMMAR_CHARACTERS = 2**15


def create_app(settings: ServerSettings, engine: Engine, store: Store) -> FastAPI:
    routes = _Routes(settings, engine, store)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for method, path, handler in (
        ("POST", "/v1/chat/completions", routes.generator(ChatBody)),
        (
            "POST",
            "/v1/chat/completions/input_tokens",
            routes.counter(ChatBody, routes.input_tokens),
        ),
        ("POST", "/v1/completions", routes.generator(CompletionBody)),
        ("POST", "/v1/responses", routes.generator(ResponsesBody)),
        ("POST", "/v1/responses/input_tokens", routes.counter(ResponsesBody, routes.input_tokens)),
        ("GET", "/v1/responses/{id}", routes.stored_response),
        ("DELETE", "/v1/responses/{id}", routes.delete_response),
        ("POST", "/v1/messages", routes.generator(MessagesBody)),
        ("POST", "/v1/messages/count_tokens", routes.counter(MessagesBody, routes.count_tokens)),
        ("POST", "/completion", routes.generator(NativeCompletionBody)),
        ("POST", "/infill", routes.generator(InfillBody)),
        ("POST", "/apply-template", routes.counter(TemplateBody, routes.apply_template)),
        ("POST", "/tokenize", routes.counter(TokenizeBody, routes.tokenize)),
        ("POST", "/detokenize", routes.detokenize),
        ("GET", REQUESTS_PATH, routes.running.listing),
        ("DELETE", REQUESTS_PATH + "/{id}", routes.running.end),
        ("POST", REQUESTS_PATH + "/{id}/answer", routes.running.answer),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.model),
        ("GET", "/props", routes.props),
        ("GET", "/health", routes.health),
        ("GET", "/metrics", routes.metrics),
        ("GET", "/version", routes.version),
        ("GET", STATUS_PATH, routes.page.status),
        *(("GET", path, routes.page.file) for path in FILES),
    ):
        app.add_route(path, handler, [method])
    app.add_exception_handler(HTTPException, no_such_route)
    # The last one added is the outermost. A browser's preflight carries no key.
    app.add_middleware(Authentication, settings=settings)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_origin_regex=local_origins(settings),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[
                WITHOUT_EFFECT_HEADER,
                DROPPED_REASONING_HEADER,
                RESTORED_HEADER,
                *ID_HEADERS,
            ],
        )
    if settings.log_requests:
        quiet = (route_path(path, settings.root_path) for path in settings.quiet_paths)
        app.add_middleware(AccessLog, quiet_paths={STATUS_PATH, REQUESTS_PATH, *quiet})
    app.add_middleware(RequestIds)
    return app


class _Routes:
    def __init__(self, settings: ServerSettings, engine: Engine, store: Store) -> None:
        self._names = settings.served_model_names
        self._engine = engine
        self._store = store
        self._preprocessor = Preprocessor(settings, engine.info)
        self._metrics = Metrics(engine, self._names[0], settings.keys)
        self._notices = Notices()
        self._bodies, self._grammars = Lane(_LARGE_BODY_BYTES), Lane(_LARGE_GRAMMAR_CHARACTERS)
        self.page = Page(engine, self._names[0])
        self.running = Running()
        self._created = int(time.time())
        self._commit = commit()

    def generator(self, protocol: type[GenerationBody]) -> Handler:
        def prepare(
            text: bytes, key: bytes, allowance: float
        ) -> tuple[GenerationBody, Recall, PreparedRequest]:
            body = protocol.read(text)
            recall = self._recall(body, key, allowance)
            return body, recall, recall.prepare()

        async def generate(request: Request) -> Response:
            origin = Origin(request.scope[REQUEST_ID], request.scope[CALLER], time.monotonic())
            text = await read_body(request, self._bodies)
            preparing = partial(prepare, text, request.scope[CALLER].secret.encode())
            body, recall, prepared = await self._bodies.run_growing(request, text, preparing)
            grammar = prepared.prompts[0].request.params.grammar
            generation = Generation(prepared, origin, partial(self._report, origin.id))
            self.running.add(generation)
            try:
                size = len(grammar.source) if grammar else 0
                submitting = partial(generation.submit, self._engine, body.priority)
                await self._grammars.run(request, text, size, submitting)
                writer = body.writer(prepared, generation.usage)
                return GenerationResponse(
                    generation,
                    writer,
                    recall,
                    stream=body.stream,
                    headers={**self._notices.headers(prepared, origin.id), **writer.headers},
                    on_end=self._ended,
                )
            except BaseException:
                generation.close()
                self.running.remove(generation)
                raise

        return generate

    def counter(
        self, protocol: type[Prompting], answer: Callable[[Prompting, Recall], dict[str, Any]]
    ) -> Handler:
        def count(text: bytes, key: bytes, allowance: float) -> Response:
            body = protocol.read(text)
            return json_response(answer(body, self._recall(body, key, allowance)))

        async def handle(request: Request) -> Response:
            text = await read_body(request, self._bodies)
            counting = partial(count, text, request.scope[CALLER].secret.encode())
            return await self._bodies.run_growing(request, text, counting)

        return handle

    def count_tokens(self, body: MessagesBody, recall: Recall) -> dict[str, Any]:
        return {"input_tokens": len(recall.tokenize())}

    def input_tokens(self, body: PromptBody, recall: Recall) -> dict[str, Any]:
        return {"object": "response.input_tokens", "input_tokens": len(recall.tokenize())}

    def apply_template(self, body: TemplateBody, recall: Recall) -> dict[str, Any]:
        return {"prompt": recall.render()}

    def tokenize(self, body: TokenizeBody, recall: Recall) -> dict[str, Any]:
        info, tokens = self._engine.info, recall.tokenize()
        spell = info.tokenizer.inner.id_to_token
        pieces = ({"id": token, "piece": info.tokenizer.piece_text(token)} for token in tokens)
        return {
            "count": len(tokens),
            "max_model_len": info.max_model_len,
            "tokens": list(pieces) if body.with_pieces else tokens,
            "token_strs": list(map(spell, tokens)) if body.return_token_strs else None,
        }

    async def detokenize(self, request: Request) -> Response:
        def answer() -> Response:
            body = DetokenizeBody.read(text)
            self._preprocessor.check_model(body.model)
            decoded = self._preprocessor.detokenize(body.tokens)
            return json_response(dict.fromkeys(("prompt", "content"), decoded))

        text = await read_body(request, self._bodies)
        return await self._bodies.run(request, text, len(text), answer)

    async def stored_response(self, request: Request) -> Response:
        def answer() -> Response:
            response = self._responses(request).get(request.path_params["id"])
            output = list(map(with_encrypted_content, response["output"]))
            return json_response(response | {"output": output})

        if request.query_params.get("stream") == "true":
            raise Failure(400, "a stored response cannot be streamed", param="stream")
        return await asyncio.to_thread(answer)

    async def delete_response(self, request: Request) -> Response:
        response_id = request.path_params["id"]
        await asyncio.to_thread(self._responses(request).delete, response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self._names))})

    async def model(self, request: Request) -> Response:
        name = request.path_params["name"] or "/"
        self._preprocessor.check_model(name)
        return json_response(self._card(name))

    async def props(self, request: Request) -> Response:
        """What llama.cpp's clients ask, mostly to learn the context's length."""
        info = self._engine.info
        return json_response(
            {
                "default_generation_settings": {"n_ctx": info.max_model_len},
                "total_slots": info.max_running,
                "model_alias": self._names[0],
                "model_path": self._card(self._names[0])["root"],
                "chat_template": self._preprocessor.chat_template,
                "modalities": {"vision": False, "audio": False},
                "build_info": f"leadout {full_version()}",
            }
        )

    async def health(self, request: Request) -> Response:
        if not self._engine.alive:
            raise Failure(503, "the engine has stopped")
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        text = self._metrics.exposition(request.scope[CALLER])
        return Response(text, media_type="text/plain; version=0.0.4")

    async def version(self, request: Request) -> Response:
        return json_response({"version": VERSION, "commit": self._commit})

    def _recall(self, body: PromptBody, key: bytes, allowance: float) -> Recall:
        shelf = Shelf(self._store, key, salt := _salt(key, body.cache_salt), allowance)
        body.fetch(shelf)
        parsed = replace(body.parse(), restore_reasoning=body.restore_reasoning, salt=salt)
        return Recall(shelf, parsed, self._preprocessor)

    def _responses(self, request: Request) -> Responses:
        """For a request without a body."""
        key, cache_salt = (
            request.scope[CALLER].secret.encode(),
            request.query_params.get("cache_salt", ""),
        )
        return Responses(Shelf(self._store, key, _salt(key, cache_salt)))

    def _ended(self, generation: Generation) -> None:
        self.running.remove(generation)
        self._metrics.record(generation)

    def _report(self, request_id: str, event: GuardEvent) -> None:
        self._metrics.count(event)
        if event.cause in ("budget", "answer_now"):  # someone asked, so it is no cause for alarm
            log.info("[%s] %s", request_id, event)
        else:
            log.warning("[%s] %s", request_id, event)
            self.page.note(event)

    def _card(self, name: str) -> dict[str, Any]:
        snapshot = snapshot_at(self._engine.info.folder)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "leadout",
            "root": snapshot.repository if snapshot else self._names[0],
            "revision": snapshot.commit if snapshot else None,
            "max_model_len": self._engine.info.max_model_len,
        }


def _salt(key: bytes, cache_salt: str) -> bytes:
    """A cache hit shows in the usage and in the time, so it would confirm a guessed prompt."""
    # Digests have one length, so no key and salt can spell another pair.
    return hashlib.sha256(key).digest() + hashlib.sha256(cache_salt.encode()).digest()
