"""The CPU time that the server takes to prepare one more turn of a long conversation.

It is counted from a request's arrival to the engine, which is a scripted one. Turns with and
without `cache_prompt` alternate, and must give the same ids.
"""

import itertools
import json
import random
import tempfile
import time
from bisect import bisect
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.models import granite_tokenizer
from leadout.chat.template import ChatTemplate
from leadout.server.run import frozen_heap
from support.scripted import ScriptedEngine, serving

TURNS = 15


class TimingEngine(ScriptedEngine):
    def submit(self, request, listener):
        self.reached_at = time.process_time()
        return super().submit(request, listener)


def generated() -> Iterator[dict]:
    """An agent reads Python's own library."""
    chance = random.Random(0)
    files = sorted(Path(random.__file__).parent.glob("*.py"))
    yield {"role": "user", "content": "Read the library."}
    for number in itertools.count():
        text = (path := chance.choice(files)).read_text()
        start = chance.randrange(len(text))
        function = {"name": "read", "arguments": json.dumps({"path": path.name, "from": start})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        yield {"role": "assistant", "content": text[:300], "tool_calls": [call]}
        yield {"role": "tool", "content": text[start:][:2400], "tool_call_id": call["id"]}


def recorded(folder: Path) -> Iterator[dict]:
    for path in sorted(folder.glob("*.json")):
        yield from (m for m in json.loads(path.read_text())["messages"] if m["role"] != "system")


def calls(message: dict) -> Iterator[tuple[str, str, str]]:
    for call in message.get("tool_calls") or ():
        yield call["id"], call["function"]["name"], call["function"]["arguments"]


def as_items(message: dict) -> Iterator[dict]:
    if message["role"] == "tool":
        answer = {"call_id": message["tool_call_id"], "output": message["content"]}
        yield {"type": "function_call_output", **answer}
        return
    if thought := message.get("reasoning_content"):
        yield {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]}
    yield {"role": message["role"], "content": message["content"] or ""}
    for call_id, name, arguments in calls(message):
        yield {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}


def as_blocks(message: dict) -> dict:
    if message["role"] == "tool":
        result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
        return {"role": "user", "content": [{"type": "tool_result", **result}]}
    blocks = [{"type": "text", "text": message["content"] or ""}]
    if thought := message.get("reasoning_content"):
        blocks.insert(0, {"type": "thinking", "thinking": thought})
    for call_id, name, arguments in calls(message):
        blocks.append(
            {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)}
        )
    return {"role": message["role"], "content": blocks}


ROUTES = {
    "/v1/chat/completions": lambda history: {"messages": history},
    "/v1/responses": lambda history: {"input": [i for m in history for i in as_items(m)]},
    "/v1/messages": lambda history: {"messages": list(map(as_blocks, history)), "max_tokens": 9},
}


def print_times(http, engine, messages, tokens):
    def is_long(end):
        reply = http.post("/tokenize", json={"messages": messages[:end]})
        return reply.is_error or reply.json()["count"] >= tokens

    def send(route, end, reuse):
        fields = {"cache_prompt": reuse, "cache_salt": route}
        body = json.dumps(ROUTES[route](messages[:end]) | fields).encode()
        engine.reset()
        start = time.process_time()
        http.post(route, content=body).raise_for_status()
        return 1000 * (engine.reached_at - start), engine.requests[0].prompt

    ends = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    first, *later = ends[bisect(ends, False, key=is_long) - 1 :][: 1 + TURNS]
    for route in ROUTES:
        send(route, first, True)
        reused, whole = [], []
        for end in later:
            (fast, ids), (slow, expected) = send(route, end, True), send(route, end, False)
            assert ids == expected
            reused.append(fast)
            whole.append(slow)
        print(
            f"{route}, {end:,} messages, {len(ids):,} tokens: {median(reused):.0f} ms "
            f"(at most {max(reused):.0f}), and {median(whole):.0f} ms without reuse"
        )


def main(parser, words):
    parser.add_argument("--tokens", type=int, default=240_000)
    parser.add_argument("--template", type=Path, help="a checkpoint's folder, in Granite's place")
    parser.add_argument("--conversations", type=Path, help="a folder of chat requests, to join")
    options = parser.parse_args(words)
    tokenizer, folder = granite_tokenizer(options.template)
    source = recorded(options.conversations) if options.conversations else generated()
    messages = list(itertools.islice(source, options.tokens // 50 + 3 * TURNS))
    with tempfile.TemporaryDirectory() as scratch:
        info = {"tokenizer": tokenizer, "max_model_len": 2 * options.tokens + 2**15}
        engine = TimingEngine(Path(scratch), ChatTemplate.load(folder).source, **info)
        with serving(engine) as http, frozen_heap():
            print_times(http, engine, messages, options.tokens)
