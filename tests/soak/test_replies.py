"""The store of replies under load: kills beside a second server, damage, a flood and a full disk.

Clients converse without sending reasoning back. No prompt may hold another reasoning than the one
that its client got, and no request may fail. Unless the file is damaged or flooded, nothing that a
client has been given may be lost either.
"""

import asyncio
import random
import subprocess
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
import pytest

from leadout.config.replies import REPLY_MEMORY_BYTES, store_path
from support import forced
from support.chat_models import tokenizer
from support.servers import server

pytestmark = pytest.mark.soak

FLAGS = (
    "--max-model-len=2048",
    "--kv-cache-memory-bytes=8M",
    "--threads=1",
    "--api-key",
    *("client", "flood"),
    "--no-enable-log-requests",
)
# A few letters of reasoning, and then a few of an answer.
SAMPLING = {
    "logit_bias": {tokenizer().token_id(letter): 100 for letter in "XYZQWK"},
    "thinking_token_budget": 12,
    "guided_regex": "[XYZ]{6}",
}
TURNS = 8


@dataclass
class Talk:
    """One conversation, which goes on by either API."""

    messages: list = field(default_factory=list)
    thoughts: list = field(default_factory=list)
    response_id: str | None = None


class Clients:
    def __init__(self, *, may_lose):
        self.figures = Counter()
        self._may_lose = may_lose
        self._rng = random.Random(0)
        self._talks = [Talk() for _ in range(6)]

    def run(self, urls, seconds, *others, then=lambda: None):
        async def run():
            headers = {"x-api-key": "client"}
            async with httpx.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
                work = [self._converse(http, urls, place) for place in range(len(self._talks))]
                tasks = list(map(asyncio.create_task, [*work, *(each(http) for each in others)]))
                done, _ = await asyncio.wait(tasks, timeout=seconds, return_when="FIRST_EXCEPTION")
                then()
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
                for task in done:
                    task.result()

        asyncio.run(run())

    async def _converse(self, http, urls, place):
        while True:
            talk, url = self._talks[place], self._rng.choice(urls)
            await self._check(http, url, talk)
            if len(talk.thoughts) == TURNS or not await self._turn(http, url, talk):
                self._talks[place] = Talk()

    async def _check(self, http, url, talk):
        if not talk.messages:
            return
        counted = await http.post(f"{url}/tokenize", json={"messages": talk.messages})
        turns = tokenizer().decode(counted.raise_for_status().json()["tokens"]).split("<think>")
        for turn, thought in zip(turns[1:-1], talk.thoughts, strict=True):
            found = turn.partition("</think>")[0]
            assert found == thought or (self._may_lose and not found)
            self.figures["turns restored" if found else "turns lost"] += 1

    async def _turn(self, http, url, talk):
        question = {"role": "user", "content": f"{self._rng.getrandbits(64)}"}
        if talk.response_id or (not talk.messages and self._rng.random() < 0.5):
            body = {"input": [question], "previous_response_id": talk.response_id}
            response = await http.post(f"{url}/v1/responses", json=body | SAMPLING)
            if self._may_lose and "previous_response_not_found" in response.text:
                self.figures["responses lost"] += 1
                return False
            made = response.raise_for_status().json()
            thought, answer = (item["content"][0]["text"] for item in made["output"])
            talk.response_id = made["id"]
            self.figures["responses stored"] += made["store"]
        else:
            body = {"messages": [*talk.messages, question]}
            response = await http.post(f"{url}/v1/chat/completions", json=body | SAMPLING)
            message = response.raise_for_status().json()["choices"][0]["message"]
            thought, answer = message["reasoning"], message["content"]
        talk.messages += [question, {"role": "assistant", "content": answer}]
        talk.thoughts.append(thought)
        return True


def flooding(url, figures, **fields):
    """Another key stores images, which take room in the store and none in the prompt."""

    async def client(http):
        rng = random.Random(figures["kB of the flood stored"])
        while True:
            image = {"type": "input_image", "image_url": rng.randbytes(200_000).hex()}
            body = {"input": [{"role": "user", "content": [image]}], "max_output_tokens": 1}
            options = {"json": body | fields, "headers": {"x-api-key": "flood"}}
            made = (await http.post(f"{url}/v1/responses", **options)).raise_for_status().json()
            figures["kB of the flood stored"] += 200 * made["store"]

    return client


def flood(clients, url, size):
    """Until that many bytes have been stored, and for a moment in any case."""
    for _ in range(100):
        clients.run([url], 3, flooding(url, clients.figures))
        if clients.figures["kB of the flood stored"] * 1000 > size:
            return
    pytest.fail("the flood is not being stored")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return forced.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def no_tracebacks(tmp_path):
    yield
    for log in tmp_path.glob("*.log"):
        assert "Traceback" not in log.read_text()


def test_kills_beside_a_second_server_lose_nothing_and_damage_misleads_nobody(model, tmp_path):
    async def damage(http):
        while True:
            await asyncio.sleep(0.2)
            with suppress(FileNotFoundError, ValueError), store_path(tmp_path).open("r+b") as file:
                file.seek(rng.randrange(file.seek(0, 2)))
                file.write(rng.randbytes(rng.choice([1, 100])))

    rng, flags = random.Random(0), [*FLAGS, f"--kv-cache-dir={tmp_path}", "--reply-store-bytes=8M"]
    clients, sizes = Clients(may_lose=False), []
    with server(model, flags, tmp_path / "lasting.log") as (lasting, _):
        for kill in range(4):
            with server(model, flags, tmp_path / f"{kill}.log") as (url, process):
                other = flooding(url, clients.figures)
                clients.run([lasting, url], rng.uniform(3, 6), other, then=process.kill)
            sizes.append(store_path(tmp_path).stat().st_size)
        flood(clients, lasting, 16 * 2**20)
        sizes.append(store_path(tmp_path).stat().st_size)
        with server(model, flags, tmp_path / "damaged.log") as (url, _):
            (damaged := Clients(may_lose=True)).run([lasting, url], 15, damage)
    print(clients.figures, sizes, damaged.figures)
    assert clients.figures["turns restored"] and clients.figures["responses stored"]
    assert max(sizes) < 8 * 2**20


def test_a_full_disk_and_a_flood_lose_nothing_and_stay_within_the_planned_memory(model, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=2m none {disk} && exec "$@"'
    small_disk = "unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"
    if subprocess.run([*small_disk, "true"]).returncode:
        pytest.skip("cannot mount a small disk; allow user namespaces, or run as root")
    clients, log = Clients(may_lose=False), tmp_path / "full.log"
    with server(model, [*FLAGS, f"--kv-cache-dir={disk}"], log, small_disk) as (url, process):
        # The same requests without storing, so that what they take themselves is not counted.
        before = process.memory_info().rss
        clients.run([url], 15, flooding(url, clients.figures, store=False))
        at_rest = process.memory_info().rss
        flood(clients, url, 1.5 * REPLY_MEMORY_BYTES)
        growth = process.memory_info().rss - at_rest
    print(clients.figures, f"{(at_rest - before) >> 20} MiB to warm up, and {growth >> 20} more")
    assert "disk is full" in log.read_text() and clients.figures["turns restored"]
    # One of two keys has flooded, so half of the store is in use.
    assert growth < REPLY_MEMORY_BYTES
