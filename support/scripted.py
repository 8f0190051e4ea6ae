"""An engine that says what a test tells it to, and a real server in front of any engine."""

import copy
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx
from tokenizers.decoders import DecodeStream

from leadout.backends.scores import Logprobs
from leadout.engine.interface import (
    Engine,
    EngineInfo,
    EngineStats,
    Finish,
    GuardEvent,
    Listener,
    Request,
    Token,
    Update,
)
from leadout.errors import LeadoutError, OverloadedError
from leadout.server.run import Server, bind
from leadout.server.settings import ServerSettings
from leadout.speculation.stats import SpeculationStats
from support.chat_models import END, TAGGED, tokenizer, write_template

MODEL = "scripted"
PATIENCE_SECONDS = 30


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


@dataclass
class Script:
    text: str
    # Tokens a round. All but the last of a round count as accepted drafts.
    burst: int = 1
    cached_tokens: int = 0
    decode_seconds: float = 0.0
    # If given, the reply stops short of its end token until this is set.
    gate: threading.Event | None = None
    # Raised by `submit`, or delivered in place of the end token.
    refusal: Exception | None = None
    error: LeadoutError | None = None
    # Comes with the first token.
    event: GuardEvent | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)


class ScriptedEngine:
    def __init__(self, folder: Path, template: str = TAGGED, **info: object) -> None:
        defaults = {
            "folder": write_template(folder, template),
            "model_type": "laguna",
            "tokenizer": tokenizer(),
            "generation_config": {},
            "max_model_len": 4096,
            "kv_cache_dtype": "fp8",
            "page_tokens": 16,
            "cache_pages": 64,
            "max_running": 8,
            "drafters": ("dflash", "ngram"),
            "max_draft_tokens": 15,
        }
        self.info = EngineInfo(**{**defaults, **info})
        self.alive = True
        self.requests: list[Request] = []
        self._scripts: deque[Script] = deque()
        self._stats = EngineStats()
        self._lock = threading.Lock()

    def say(self, text: str = "", **options: object) -> Script:
        self._scripts.append(script := Script(text, **options))
        return script

    def reset(self) -> None:
        self.requests.clear()
        self._scripts.clear()

    def prompt(self, index: int = -1) -> str:
        return self.info.tokenizer.decode(self.requests[index].prompt)

    def submit(self, request: Request, listener: Listener) -> Callable[[], None]:
        script = self._scripts.popleft() if self._scripts else Script("hm</think>ok")
        if script.refusal:
            raise script.refusal
        self.requests.append(request)
        threading.Thread(target=self._run, args=(request, script, listener), daemon=True).start()
        return script.cancelled.set

    def stats(self) -> EngineStats:
        with self._lock:
            return copy.deepcopy(self._stats)

    def close(self) -> None:
        self.alive = False

    def _run(self, request: Request, script: Script, listener: Listener) -> None:
        tokens, reason, stop_reason = self._tokens(request, script.text)
        tokens[0] = replace(tokens[0], event=script.event)
        held = script.gate or script.error
        body, last = (tokens[:-1], [tokens[-1:]]) if held else (tokens, [])
        rounds = [body[at : at + script.burst] for at in range(0, len(body), script.burst)] + last
        speculation = SpeculationStats()
        request.status.place = "running"
        for index, committed in enumerate(rounds, 1):
            finish = None
            if index == len(rounds):
                while script.gate and not script.gate.wait(0.002):
                    if script.cancelled.is_set():
                        return
                    if not self.alive:
                        listener(OverloadedError("the server is shutting down"))
                        return
                if script.error:
                    listener(script.error)
                    return
                finish = Finish(
                    reason=reason,
                    stop_reason=stop_reason,
                    prompt_tokens=len(request.prompt),
                    cached_tokens=script.cached_tokens,
                    completion_tokens=len(tokens),
                    speculation=speculation,
                    decode_seconds=script.decode_seconds,
                )
            with self._lock:
                self._stats.generated_tokens += len(committed)
                for stats in (speculation, self._stats.speculation) if script.burst > 1 else ():
                    stats.record("dflash", len(request.prompt), script.burst, len(committed) - 1)
            drafts = [replace(token, origin="dflash") for token in committed[:-1]]
            drafted = script.burst if script.burst > 1 else 0
            scored = index == 1 and request.params.prompt_logprobs is not None
            scores = [Logprobs(-2.0, 3, [(0, -1.0)])] * (len(request.prompt) - 1) * scored
            cached = script.cached_tokens if index == 1 else 0
            listener(Update(drafts + committed[-1:], finish, drafted, scores, cached))

    def _tokens(self, request: Request, text: str) -> tuple[list[Token], str, str | None]:
        params, vocabulary = request.params, self.info.tokenizer
        stop = next((stop for stop in params.stop if stop in text), None)
        text = text.partition(stop)[0] if stop else text
        ids = vocabulary.encode(text + END, add_special_tokens=False)
        decoder = DecodeStream(skip_special_tokens=params.skip_special_tokens)
        texts = [decoder.step(vocabulary.inner, token) or "" for token in ids[:-1]] + [""]
        tokens = []
        for token, piece in zip(ids, texts, strict=True):
            top = [(token, -0.25), (token + 1, float("-inf"))][: params.logprobs]
            logprobs = None if params.logprobs is None else Logprobs(-0.25, 1, top)
            tokens.append(Token(token, piece, "target", logprobs))
        room = self.info.max_model_len - len(request.prompt)
        if len(tokens) > (limit := min(params.max_tokens or room, room)):
            return tokens[:limit], "length", None
        return tokens, "stop", stop


@contextmanager
def serving(engine: Engine, **settings: object) -> Iterator[httpx.Client]:
    """Serve on a free loopback port, and give a client of that server."""
    server = Server(ServerSettings(**{"served_model_names": (MODEL,), **settings}))
    server.open(engine)
    with bind("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            server.running_on(listener),
            httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False) as client,
        ):
            wait_until(lambda: server.started)
            yield client


def events(response: httpx.Response) -> list[dict]:
    """The JSON of each event of a stream."""
    assert response.status_code == 200, response.text
    lines = (line.removeprefix("data: ") for line in response.text.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]
