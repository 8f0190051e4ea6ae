"""Heavy clients, one kind at a time, each beside a client of small requests.

The model has a context of 1,048,576 tokens. It fails unless every small request is answered within
a second, and the server's peak memory stays within 300 MB of what it held at rest.
"""

import asyncio
import json
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from support import tiny
from support.request_bodies import CHAT, HI, SMALL, TEXT, properties
from support.servers import peak_bytes, server

CONTEXT, UNREAD_SECONDS = 2**20, 30
SLOWEST_SECONDS, MOST_GROWTH_MB = 1.0, 300


def encoded(body):
    return json.dumps(body, separators=(",", ":")).encode()


def posting(path, body, status, *, copies=1, patience=None):
    """The body is made beforehand, or making it would delay the small requests' client."""
    content = encoded(body)

    async def post(http):
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                response = await http.post(path, content=content)
            if response.status_code != status:
                return f"{response.status_code} in place of {status}: {response.text:.200}"
        return None

    async def client(http):
        return next(filter(None, await asyncio.gather(*(post(http) for _ in range(copies)))), None)

    return client


def leaving_unread(seconds):
    body = SMALL | {
        "n": 32,
        "logprobs": 20,
        "max_tokens": 10**5,
        "ignore_eos": True,
        "stream": True,
    }

    async def client(http):
        async with http.stream("POST", TEXT, json=body) as response:
            await asyncio.sleep(seconds)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds / 4):
                    async for _ in response.aiter_raw():
                        pass

    return client


def heavy_clients():
    code = Path(json.__file__).read_text()
    code *= 8 * 10**6 // len(code)
    ids, brief = [1] * 8_000_000, SMALL | {"max_tokens": 40}
    ambiguous = {"guided_grammar": 'start: s\ns: s s | "a"', "max_tokens": 900, "min_tokens": 900}
    tools = [{"function": {"name": f"tool_{index}"}} for index in range(2048)]
    return {
        "two prompts of 8 MB": posting(TEXT, {"prompt": code}, 400, copies=2),
        "two messages of 8 MB": posting(
            CHAT, {"messages": [{"role": "user", "content": code}]}, 400, copies=2
        ),
        "six schemas of 15,000 properties": posting(
            TEXT, SMALL | {"guided_json": properties(15_000, required=False)}, 400, copies=6
        ),
        "six of 5,000, whose clients hang up": posting(
            TEXT,
            SMALL | {"guided_json": properties(5000, required=True)},
            200,
            copies=6,
            patience=0.3,
        ),
        "a stream that is left unread": leaving_unread(UNREAD_SECONDS),
        "8 million ids to detokenize": posting("/detokenize", {"tokens": ids}, 413),
        "a whole context to detokenize": posting("/detokenize", {"tokens": ids[:CONTEXT]}, 200),
        "8 million stop tokens": posting(TEXT, SMALL | {"stop_token_ids": ids}, 413),
        "an ambiguous grammar": posting(TEXT, SMALL | ambiguous, 400),
        "2,048 tools, required": posting(
            CHAT, HI | {"tools": tools, "tool_choice": "required", "max_tokens": 40}, 200
        ),
        "2,100 choices": posting(TEXT, brief | {"guided_choice": list(map(str, range(2100)))}, 200),
        "520 optional properties": posting(
            TEXT, brief | {"guided_json": properties(520, required=False)}, 200
        ),
    }


async def slowest_beside(http, running):
    slowest = 0.0
    # It goes on for a moment, to meet work that a client which hung up has left behind.
    while not running.done() or time.monotonic() < running.result()[1] + 0.5:
        started = time.monotonic()
        (await http.post(TEXT, json=SMALL)).raise_for_status()
        slowest = max(slowest, time.monotonic() - started)
        await asyncio.sleep(0.05)
    return slowest


async def run(url, process):
    """Returns each kind's figures, and the faults."""
    figures, faults = {}, []

    async def timed(client):
        return await client(http), time.monotonic()

    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as http:
        (await http.post(TEXT, json=SMALL | {"guided_regex": "a+"})).raise_for_status()
        at_rest = process.memory_info().rss / 1e6
        for name, client in heavy_clients().items():
            running = asyncio.create_task(timed(client))
            slowest = await slowest_beside(http, running)
            growth = peak_bytes(process) / 1e6 - at_rest
            figures[name] = {"slowest_seconds": round(slowest, 2), "peak_growth_mb": round(growth)}
            if fault := running.result()[0]:
                faults.append(f"{name}: {fault}")
            if slowest > SLOWEST_SECONDS or growth > MOST_GROWTH_MB:
                faults.append(f"{name}: {figures[name]}")
    return figures, faults


@pytest.mark.soak
def test_heavy_clients_neither_delay_others_nor_swell_the_server(tmp_path):
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=CONTEXT)
    flags = "--tool-call-parser=hermes", "--no-enable-log-requests"
    with server(model, flags, tmp_path / "server.log") as (url, process):
        figures, faults = asyncio.run(run(url, process))
    print(json.dumps(figures, indent=2))
    assert faults == []
