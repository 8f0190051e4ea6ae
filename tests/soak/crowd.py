"""Soak a server with concurrent clients that disconnect, send bad requests and overfill its cache.

It starts `leadout serve`, runs each seeded case alone, and then runs them all in a crowd. It finds
a fault unless every finished reply equals its solo run, no 5xx but the overload reply appears, the
cache ends up free, and memory stays flat. With `kills`, the same cases then meet `disk.py`.
"""

import asyncio
import json
import random
import re
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from support.request_bodies import CHAT, TEXT
from support.servers import server
from tests.soak import disk

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

# Memory may grow by this much between the end of the first quarter of the run and its end.
MAX_GROWTH_MIB = 32
PATIENCE_SECONDS = 300

SERVER_FLAGS = (
    "--max-model-len=512",
    # Together these admit about ten requests, with pages for fewer than ten of average length.
    "--kv-cache-memory-bytes=1600000",
    "--max-num-seqs=512",
    "--max-num-batched-tokens=64",
    "--max-queued-requests=20",
    "--no-enable-log-requests",
)
SAMPLING = (
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 5, "min_p": 0.05},
    {"temperature": 0.5, "repetition_penalty": 1.2, "presence_penalty": 0.5},
    {"temperature": 1.0, "stop": ["a", "Q"]},
    {"temperature": 1.0, "guided_regex": "([a-c]{3} ){20}"},
)
MISTAKES = (
    {"temperature": -1},
    {"logit_bias": {"999999": 1}},
    {"guided_regex": "("},
    {"stop": [3]},
    {"messages": 1, "input": 1, "prompt": {}},
    {
        "prompt": "z" * 5000,
        "input": "z" * 5000,
        "messages": [{"role": "user", "content": "z" * 5000}],
    },
)


@dataclass(frozen=True)
class Case:
    path: str
    body: dict[str, Any]


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    resident_mib: list[float] = field(default_factory=list)
    preemptions: int = 0
    cached_tokens: int = 0
    disk: Counter[str] = field(default_factory=Counter)


def make_case(rng: random.Random) -> Case:
    """Prompts share a few openings and repeat themselves, so that caching and drafting both act."""
    opening = f"Topic {rng.randrange(4)}. " * rng.choice([0, 8, 16])
    text = opening + "".join(rng.choices("abcxyz ", k=rng.randint(3, 20))) * rng.randint(1, 14)
    limit = rng.randint(1, 160)
    if rng.random() < 0.25:  # admitted easily, these outgrow the cache later
        text, limit = text[-20:], 450
    messages = [{"role": "user", "content": text}]
    path, body = rng.choice(
        [
            (CHAT, {"messages": messages, "max_tokens": limit}),
            (TEXT, {"prompt": text, "max_tokens": limit}),
            (RESPONSES, {"input": text, "max_output_tokens": limit}),
            (MESSAGES, {"messages": messages, "max_tokens": limit}),
        ]
    )
    return Case(path, {**body, **rng.choice(SAMPLING), "seed": rng.getrandbits(32)})


def read_reply(path: str, response: httpx.Response) -> tuple[str, int]:
    """A reply's text and its number of tokens, whether or not it was streamed."""
    if response.headers["content-type"].startswith("text/event-stream"):
        events = [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)$", response.text)]
    else:
        events = [response.json()]
    if errors := [event["error"] for event in events if event.get("error")]:
        return f"failed: {errors}", 0
    if path == RESPONSES:
        last = events[-1].get("response", events[-1])
        texts = [part["text"] for item in last["output"] for part in item["content"]]
        return "".join(texts), last["usage"]["output_tokens"]
    usage = [event["usage"] for event in events if event.get("usage")][-1]
    if path == MESSAGES:
        blocks = [b for event in events for b in event.get("content") or [event.get("delta", {})]]
        return "".join(block.get("text", "") for block in blocks), usage["output_tokens"]
    choices = [choice for event in events for choice in event["choices"]]
    holders = [choice.get("message") or choice.get("delta") or choice for choice in choices]
    text = "".join(holder.get("content") or holder.get("text", "") for holder in holders)
    return text, usage["completion_tokens"]


class Soak:
    def __init__(self, server: psutil.Process, clients: int, seed: int) -> None:
        self.report = Report()
        self._clients = clients
        self._server = server
        self._rng = random.Random(seed)
        self._solo: list[tuple[Case, tuple[str, int]]] = []

    async def run(self, url: str, requests: int) -> None:
        async with self._connect(url) as http:
            await self._run(http, requests)

    async def crowd(self, url: str) -> None:
        async def client() -> None:
            while True:
                self.report.disk[await self._one_request(http)] += 1

        async with self._connect(url) as http, asyncio.TaskGroup() as clients:
            for _ in range(max(self._clients // 4, 1)):
                clients.create_task(client())

    def _connect(self, url: str) -> httpx.AsyncClient:
        limits = httpx.Limits(max_connections=self._clients)
        return httpx.AsyncClient(
            base_url=url, timeout=PATIENCE_SECONDS, limits=limits, trust_env=False
        )

    async def _run(self, http: httpx.AsyncClient, requests: int) -> None:
        for _ in range(max(1, requests // 10)):
            case = make_case(self._rng)
            response = await http.post(case.path, json={**case.body, "cache_prompt": False})
            self._solo.append((case, read_reply(case.path, response.raise_for_status())))
        numbers = iter(range(requests))

        async def client() -> None:
            for number in numbers:
                if number % max(1, requests // 4) == 0:
                    self._note_memory()
                self.report.outcomes[await self._one_request(http)] += 1

        await asyncio.gather(*(client() for _ in range(self._clients)))
        await self._check_at_rest(http)

    async def _one_request(self, http: httpx.AsyncClient) -> str:
        rng = self._rng
        case, expected = rng.choice(self._solo)
        body = {**case.body, "stream": rng.random() < 0.6}
        if case.path in (CHAT, TEXT):
            body["stream_options"] = {"include_usage": True}
        [intent] = rng.choices(["finish", "leave", "err"], [7, 2, 1])
        if intent == "err":
            body |= rng.choice(MISTAKES)
        try:
            async with asyncio.timeout(rng.uniform(0, 0.5) if intent == "leave" else None):
                response = await http.post(case.path, json=body)
        except TimeoutError:
            return "disconnected"
        if response.status_code == 503 and response.json()["error"]["type"] == "overloaded_error":
            await asyncio.sleep(float(response.headers["retry-after"]))
            return "overloaded"
        if response.status_code != (400 if intent == "err" else 200):
            return self._fault(f"{case.path} gave {response.status_code}: {response.text:.200}")
        if intent == "err":
            return "refused"
        if (reply := read_reply(case.path, response)) != expected:
            return self._fault(f"{case.path} {body} gave {reply}, but alone {expected}")
        return "equal to solo"

    async def _check_at_rest(self, http: httpx.AsyncClient) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS / 10
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        while True:
            families = text_string_to_metric_families((await http.get("/metrics")).text)
            levels = {
                f.name.removeprefix("vllm:"): f.samples[0].value for f in families if f.samples
            }
            held = {name: levels[name] for name in gauges if levels[name]}
            if not held or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.1)
        if held:
            self._fault(f"with no client left, the server still has {held}")
        self.report.preemptions = int(levels["num_preemptions"])
        self.report.cached_tokens = int(levels["prefix_cache_hits"])
        self._note_memory()
        resident = self.report.resident_mib
        if (growth := resident[-1] - resident[1]) > MAX_GROWTH_MIB:
            self._fault(f"memory grew by {growth:.0f} MiB")

    def _note_memory(self) -> None:
        self.report.resident_mib.append(round(self._server.memory_info().rss / 2**20, 1))

    def _fault(self, description: str) -> str:
        self.report.faults.append(description)
        return "wrong"


def soak(
    model: Path, requests: int, clients: int, seed: int, flags: Sequence[str] = (), kills: int = 0
) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "server.log"
        with server(model, [*SERVER_FLAGS, *flags], log) as (url, process):
            run = Soak(process, clients, seed)
            asyncio.run(run.run(url, requests))
        report = run.report
        if process.returncode or "Traceback" in log.read_text():
            report.faults.append(
                f"the server's status was {process.returncode}:\n{log.read_text()}"
            )
        if kills:
            own = [*SERVER_FLAGS, *flags]
            figures, faults = disk.run(model, own, Path(folder), run.crowd, kills, seed)
            report.disk.update(figures)
            report.faults += faults
    return report
