"""A server that lives in the client's event loop, whose clock jumps ahead when all is waiting.

Its timing is therefore exact, however busy the machine. It answers in the shapes of vLLM 0.35,
of llama-server, or of a server that has only OpenAI's routes. A token is a word.
"""

import asyncio
import json
import selectors
from collections import Counter
from dataclasses import dataclass, field

import httpx

URL = "http://127.0.0.1:9"
TEMPLATE_TOKENS = 7


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and nothing will wake it"
        self.now += timeout
        return super().select(0)


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


@dataclass
class Turn:
    """One reply. Without `content` it has as many words as were asked for."""

    content: str | None = None
    reasoning: str = ""
    finish_reason: str = "stop"
    first_token_seconds: float = 0.5
    round_seconds: float = 0.1
    closing_seconds: float = 0.0
    # After the first token, each round drafts `window` tokens and accepts these, in turn.
    window: int = 0
    accepts: tuple[int, ...] = (0,)
    # Members of the chunk that has the finish reason, and of the last one.
    ending: dict = field(default_factory=dict)
    totals: dict = field(default_factory=dict)
    # Raised, or sent and followed by the end of the stream, halfway through.
    halfway: BaseException | bytes | None = None
    refusal: tuple[int, object] | None = None
    # What another client adds to the counters meanwhile.
    traffic: dict = field(default_factory=dict)


@dataclass
class Simulated:
    engine: str = "vllm"
    context: int = 65536
    key: str | None = None
    model: str = "org/model-NVFP4"
    per_request_figures: bool = False
    usage: bool = True
    missing: tuple[str, ...] = ()
    turn: object = lambda body: Turn()
    bodies: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    counters: Counter = field(default_factory=Counter)
    running: int = 0
    most_running: int = 0

    def play(self, *turns):
        """These replies in order, after any warm-up, and then the last one again."""
        queue = list(turns)
        self.turn = lambda _: queue.pop(0) if len(queue) > 1 else queue[0]

    async def handle(self, request):
        self.requests.append(request)
        path = request.url.path
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return httpx.Response(401, json={"error": "Unauthorized"})
        body = json.loads(request.content) if request.content else None
        if path == "/v1/chat/completions":
            return self._chat(body)
        answer = None if path in self.missing else self._side_route(path, body)
        if answer is None:
            return httpx.Response(404, json={"detail": "Not Found"})
        return httpx.Response(200, **{"text" if isinstance(answer, str) else "json": answer})

    def _side_route(self, path, body):
        if path == "/v1/models":
            card = {"id": self.model, "owned_by": self.engine.replace(".", "")}
            if self.engine == "llama.cpp":
                card["meta"] = {"n_ctx_train": 2**20}
            elif self.engine != "plain":
                card |= {"root": self.model, "max_model_len": self.context}
            return {"object": "list", "data": [card]}
        if self.engine == "plain":
            return None
        if path == "/metrics":
            return self._metrics()
        if self.engine != "llama.cpp":
            if path == "/tokenize":
                return {"count": length(body["messages"]), "tokens": [1] * length(body["messages"])}
            return {"version": "0.35.0"} if path == "/version" else None
        if path == "/apply-template":
            return {"prompt": "x " * length(body["messages"])}
        if path == "/tokenize":
            return {"tokens": [1] * len(body.get("content", "").split())}
        props = {"default_generation_settings": {"n_ctx": self.context}, "build_info": "b9222"}
        return props if path == "/props" else None

    def _metrics(self):
        llama = self.engine == "llama.cpp"
        prefix = "llamacpp:" if llama else "vllm:"
        names = {"generated": "tokens_predicted" if llama else "generation_tokens"}
        names |= {n: f"spec_decode_num_{n}" for n in ("drafts", "draft_tokens", "accepted_tokens")}
        lines = []
        for counter, name in names.items():
            lines.append(f"# TYPE {prefix}{name}_total counter")
            # Two engines, as under data parallelism, with a brace in a label.
            lines.append(f'{prefix}{name}_total{{engine="0",m="a}} b"}} {self.counters[counter]}.0')
            lines.append(f'{prefix}{name}_total{{engine="1",m="a}} b"}} 1e3')
            lines.append(f'{prefix}{name}_created{{engine="0"}} 1.7e9')
        for position in (key for key in self.counters if isinstance(key, int)):
            name = f"{prefix}spec_decode_num_accepted_tokens_per_pos_total"
            lines.append(f'{name}{{position="{position}"}} {self.counters[position]}')
        return "\n".join(lines) + "\n"

    def _chat(self, body):
        if self.engine == "plain" and "return_token_ids" in body:
            return httpx.Response(400, json={"error": {"message": "Unknown: return_token_ids"}})
        if length(body["messages"]) + body["max_tokens"] > self.context:
            message = f"This model's maximum context length is {self.context} tokens."
            return httpx.Response(400, json={"error": {"message": message}})
        incidental = body["max_tokens"] == 1 or "three rivers" in body["messages"][-1]["content"]
        turn = Turn() if incidental else self.turn(body)
        self.bodies += [] if incidental else [body]
        if turn.refusal:
            return httpx.Response(turn.refusal[0], json=turn.refusal[1])
        headers = {"content-type": "text/event-stream"}
        return httpx.Response(200, headers=headers, content=self._stream(body, turn))

    async def _stream(self, body, turn):
        def event(**members):
            return f"data: {json.dumps(members, ensure_ascii=False)}\r\n\r\n".encode()

        name = "reasoning_content" if self.engine == "llama.cpp" else "reasoning"
        content = turn.content
        if content is None:
            content = "".join(f"w{n} " for n in range(body["max_tokens"]))
        tokens = [(name, word) for word in _words(turn.reasoning)]
        tokens += [("content", word) for word in _words(content)]
        limited = len(tokens) >= body["max_tokens"]
        tokens, accepted, sent = tokens[: body["max_tokens"]], [], 0
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        yield event(choices=[{"delta": {"role": "assistant", "content": ""}}]) + b": ping\n\n"
        while sent < len(tokens):
            await asyncio.sleep(turn.round_seconds if sent else turn.first_token_seconds)
            if turn.halfway is not None and sent >= len(tokens) // 2:
                if isinstance(turn.halfway, BaseException):
                    raise turn.halfway
                yield turn.halfway
                return
            if sent and turn.window:
                accepted.append(turn.accepts[len(accepted) % len(turn.accepts)])
            burst = tokens[sent : sent + 1 + (accepted[-1] if accepted else 0)]
            sent += len(burst)
            choice = {"delta": {k: "".join(w for j, w in burst if j == k) for k, _ in burst}}
            if body.get("return_token_ids"):
                choice["token_ids"] = [1] * len(burst)
            frame = event(choices=[choice])
            yield frame[:-9]
            yield frame[-9:]
        await asyncio.sleep(turn.closing_seconds)
        self.running -= 1
        finish = {"delta": {}, "finish_reason": "length" if limited else turn.finish_reason}
        yield event(choices=[finish], **turn.ending)
        yield event(choices=[], **self._totals(body, turn, sent, accepted) | turn.totals)
        yield b"data: [DONE]\n\n"

    def _totals(self, body, turn, generated, accepted):
        drafted = turn.window * len(accepted)
        self.counters.update(
            generated=generated,
            drafts=len(accepted),
            draft_tokens=drafted,
            accepted_tokens=sum(accepted),
        )
        self.counters.update({at: sum(n > at for n in accepted) for at in range(turn.window)})
        self.counters.update(turn.traffic)
        totals = {}
        if self.usage:
            prompt_tokens = length(body["messages"])
            totals["usage"] = {"prompt_tokens": prompt_tokens, "completion_tokens": generated}
        if self.engine == "llama.cpp":
            drafts = {"draft_n": drafted, "draft_n_accepted": sum(accepted)} if drafted else {}
            totals["timings"] = {"cache_n": 0, "predicted_n": generated, **drafts}
        elif self.per_request_figures:
            figures = {
                "num_spec_steps": len(accepted),
                "num_draft_tokens": drafted,
                "num_accepted_draft_tokens": sum(accepted),
                "num_spec_tokens": turn.window,
                "acceptance_histogram": [accepted.count(n) for n in range(turn.window + 1)],
            }
            totals["metrics"] = {"speculative_decoding": figures}
        return totals


def length(messages):
    return TEMPLATE_TOKENS + sum(len(message["content"].split()) for message in messages)


def _words(text):
    *most, last = text.split(" ")
    return [f"{word} " for word in most] + [last] * bool(last)
