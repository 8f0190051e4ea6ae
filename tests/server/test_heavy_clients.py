"""What is within a stated limit works, what is past one is refused, and neither holds up others."""

import asyncio
import itertools
import json
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from starlette.requests import ClientDisconnect

from leadout.errors import OverloadedError
from leadout.sampling import grammar
from leadout.server import generation
from leadout.server.intake import Lane
from support import engines
from support.request_bodies import CHAT, HI, SMALL, TEXT, properties
from support.scripted import serving, wait_until


@pytest.fixture(scope="module")
def real(tiny_model):
    with closing(engines.start(tiny_model(), max_num_seqs=4, max_model_len=4096)) as engine:
        yield engine


@pytest.fixture(scope="module")
def client(real):
    with serving(real, tool_call_parser="hermes") as http:
        yield http


@pytest.fixture
def stopped_clock(monkeypatch):
    """So that a slow machine is not taken for a slow grammar."""
    monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=lambda: 0))


def test_2048_tools_2100_choices_and_520_optional_properties_are_enforced(client, stopped_clock):
    tools = [{"function": {"name": f"tool_{index}"}} for index in range(2048)]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    [call] = client.post(CHAT, json=HI | forced).json()["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"].startswith("tool_")
    choices = ["", *(f"é {index}" for index in range(2100))]
    reply = client.post(TEXT, json={"prompt": "hi", "guided_choice": choices, "n": 3, "seed": 0})
    assert {each["text"] for each in reply.json()["choices"]} <= set(choices)
    schema = properties(520, required=False) | {"additionalProperties": False}
    reply = client.post(TEXT, json={"prompt": "hi", "guided_json": schema, "seed": 0})
    assert json.loads(reply.json()["choices"][0]["text"]).keys() <= schema["properties"].keys()


def forced_tools(schema, count):
    tools = [{"function": {"name": f"f{index}", "parameters": schema}} for index in range(count)]
    return HI | {"tools": tools, "tool_choice": "required"}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (TEXT, SMALL | {"guided_json": properties(15_000, required=False)}, 400, "15,000 optional"),
        (TEXT, SMALL | {"guided_json": properties(5001, required=True)}, 400, "at most 5,000"),
        (TEXT, SMALL | {"guided_json": {"required": [*map(str, range(5001))]}}, 400, "most 5,000"),
        (CHAT, forced_tools(properties(601, required=False), 1), 400, "at most 600"),
        (CHAT, forced_tools(properties(500, required=False), 66), 400, "offer fewer tools"),
        (TEXT, SMALL | {"stop_token_ids": [1] * 1025}, 400, "more than 1,024 ids"),
        ("/detokenize", {"tokens": [1] * (2**17 + 1)}, 400, "at most 131,072 tokens"),
        (TEXT, {"prompt": "some code; " * 700_000}, 400, "about 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit(client, path, body, status, message):
    response = client.post(path, json=body)
    assert (response.status_code, message in response.text) == (status, True), response.text


@pytest.mark.parametrize(("path", "field"), [("/detokenize", "tokens"), (TEXT, "stop_token_ids")])
def test_8_million_ids_are_not_even_parsed(client, path, field):
    content = f'{{"{field}":[{"1," * 8_000_000}1]}}'
    assert client.post(path, content=content).status_code == 413


@pytest.mark.parametrize(
    ("step_seconds", "n", "status"),
    [(0.02, 1, 200), (0.1, 1, 400), (0.02, 4, 400), (0.002, 12, 200)],
)
def test_a_grammar_that_is_slow_to_follow_ends_its_request(
    client, monkeypatch, step_seconds, n, status
):
    clock = itertools.count(step=step_seconds)
    monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=clock.__next__))
    response = client.post(TEXT, json={"prompt": "hi", "guided_regex": "x{90}", "n": n})
    assert response.status_code == status and ("too slow" in response.text) == (status == 400)


def test_a_grammar_is_compiled_once_for_all_choices(client, monkeypatch):
    compile_, compiled = grammar.GrammarCompiler._compile, []
    monkeypatch.setattr(
        grammar.GrammarCompiler, "_compile", lambda *each: compiled.append(1) or compile_(*each)
    )
    reply = client.post(TEXT, json={"prompt": "hi", "guided_regex": "x{3}", "n": 5}).json()
    assert ([each["text"] for each in reply["choices"]], compiled) == (["xxx"] * 5, [1])


def test_paused_requests_give_up_their_places_and_go_on_with_the_same_tokens(real):
    asked = [
        engines.request([5, 6 + seed], seed=seed, max_tokens=90, ignore_eos=True)
        for seed in range(4)
    ]
    expected, reading = [engines.ask(real, each).visible for each in asked], threading.Event()

    def pausing(request):
        rounds = itertools.count()
        return replace(request, is_paused=lambda: next(rounds) > 40 and not reading.is_set())

    before = real.stats().generated_tokens
    waits = [engines.submit(real, pausing(each)) for each in asked]
    wait_until(lambda: real.stats().generated_tokens > before and not real.stats().running)
    assert engines.ask(real, asked[0]).visible == expected[0]
    assert real.stats().generated_tokens - before < 4 * 50 + 90
    reading.set()
    assert [wait().visible for wait in waits] == expected


def test_a_stream_that_is_not_read_pauses_and_can_be_cancelled(real, client, monkeypatch):
    monkeypatch.setattr(generation, "_PAUSE_TOKENS", 300)
    body = SMALL | {"n": 32, "logprobs": 20, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with client.stream("POST", TEXT, json=body) as response:
        wait_until(lambda: len(real._scheduler.paused) == 32)
        assert client.post(TEXT, json=SMALL).status_code == 200
        paused_at, chunks = real.stats().generated_tokens, response.iter_raw()
        while real.stats().generated_tokens < paused_at + 100:
            next(chunks)
    wait_until(lambda: not real._scheduler.jobs)


def test_a_stream_that_stays_unread_is_ended(real, client, monkeypatch):
    monkeypatch.setattr(generation, "_PAUSE_TOKENS", 300)
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.05)
    body = SMALL | {"n": 32, "logprobs": 20, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with client.stream("POST", TEXT, json=body) as response:
        wait_until(lambda: len(real._scheduler.paused) == 32)
        monkeypatch.setattr(generation, "_STALL_SECONDS", 0.1)
        wait_until(lambda: not real._scheduler.jobs)
        assert b"the client read nothing" in response.read()[-300:]


def test_one_clients_choices_do_not_keep_another_waiting(real):
    asked = [
        engines.request([5, 9], seed=seed, max_tokens=120, ignore_eos=True) for seed in range(40)
    ]
    finished, expected = [], [engines.ask(real, each).ids for each in asked[:5]]
    small, before = engines.request([7], max_tokens=2), real.stats().preemptions
    replies = [[] for _ in asked]

    def listen(choice, update):
        replies[choice] += [token.id for token in update.tokens]
        if choice == 0 and len(replies[0]) == 100:
            real.submit(small, lambda update: update.finish and finished.append("small"))
        if update.finish:
            finished.append(choice)

    with real._changed:  # all arrive at once
        for choice, each in enumerate(asked):
            real.submit(replace(each, is_extra_choice=choice > 0), partial(listen, choice))
    wait_until(lambda: len(finished) == 41)
    assert (finished[0], replies[:5], real.stats().preemptions) == ("small", expected, before + 1)


def test_large_work_takes_turns_is_dropped_with_its_client_and_lets_small_work_pass():
    async def scenario():
        lane, gate, done, body = Lane(10), threading.Event(), [], bytes(8 * 2**20)

        def start(name, size, *, gone=False):
            async def is_disconnected():
                return gone

            request = SimpleNamespace(is_disconnected=is_disconnected)
            work = lambda: (size < 10 or gate.wait(30)) and done.append(name)  # noqa: E731
            return asyncio.create_task(lane.run(request, body, size, work))

        large = [start("first", 10), *(start("gone", 10, gone=True) for _ in range(14))]
        large += [start("last", 10), start("too many", 10)]
        await start("small", 9)
        gate.set()
        outcomes = await asyncio.gather(*large, return_exceptions=True)
        assert done == ["small", "first", "last"]
        assert {type(each) for each in outcomes[1:15]} == {ClientDisconnect}
        assert isinstance(outcomes[-1], OverloadedError)

    asyncio.run(scenario())
