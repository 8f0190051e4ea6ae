"""Seeing and steering running requests, over HTTP and with `leadout ps`."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import pytest

from leadout.cli.main import main
from leadout.server.keys import Key
from support import engines, tiny
from support.scripted import ScriptedEngine, events, serving, wait_until

KEYS = Key("alice", "a"), Key("bob", "b"), Key("root", "r", admin=True)
SECRET = "a secret question"
BODY = {"messages": [{"role": "user", "content": SECRET}]}


@pytest.fixture
def team(tmp_path):
    with serving(engine := ScriptedEngine(tmp_path), named_keys=KEYS, api_keys=("c",)) as http:
        yield engine, http


def call(http, key, method, path, **options):
    headers = {"x-api-key": key, **options.pop("headers", {})}
    return http.request(method, path, headers=headers, **options)


def listed(http, key):
    return call(http, key, "GET", "/requests").json()["requests"]


@contextmanager
def held(team, key, text="still thinking", name="job", **fields):
    """A reply that stops short of its end. Yields its script, and its response's future."""
    engine, http = team
    script = engine.say(text, gate=threading.Event())
    options = {"json": BODY | fields, "headers": {"x-request-id": name}}
    with ThreadPoolExecutor(1) as thread:
        response = thread.submit(call, http, key, "POST", "/v1/chat/completions", **options)
        wait_until(lambda: any(each["completion_tokens"] for each in listed(http, key)))
        try:
            yield script, response
        finally:
            script.gate.set()


def test_a_key_sees_and_steers_its_own_requests_and_an_administrator_all(team):
    engine, http = team
    with held(team, "a", priority=-3) as (script, response):
        [own] = listed(http, "a")
        assert (own["id"], own["key"], own["phase"]) == ("job", "alice", "reasoning")
        assert SECRET not in json.dumps(own) and "thinking" not in json.dumps(own)
        assert listed(http, "b") == listed(http, "c") == [] and len(listed(http, "r")) == 1
        for method, path in (("DELETE", "/requests/{}"), ("POST", "/requests/{}/answer")):
            known, unknown = (call(http, "b", method, path.format(each)) for each in ("job", "no"))
            assert (known.status_code, known.text) == (404, unknown.text)
        [request] = engine.requests
        assert not (request.status.wants_answer or script.cancelled.is_set())
        assert (request.owner, request.priority) == (b"alice", -3)
        call(http, "r", "POST", "/requests/job/answer").raise_for_status()
        assert request.status.wants_answer
    assert response.result().status_code == 200 and listed(http, "r") == []


def test_an_answer_cannot_be_asked_of_a_request_that_is_answering(team):
    with held(team, "c", "hm</think>the answer"):
        wait_until(lambda: [each["phase"] for each in listed(team[1], "c")] == ["answer"])
        assert listed(team[1], "c")[0]["key"] == "key1"
        assert call(team[1], "c", "POST", "/requests/job/answer").status_code == 409


def test_an_ended_stream_says_who_ended_it(team, caplog):
    caplog.set_level("INFO", "leadout.server")
    with held(team, "a", stream=True) as (script, response):
        call(team[1], "r", "DELETE", "/requests/job").raise_for_status()
        error = events(response.result())[-1]["error"]
        assert script.cancelled.is_set() and error["code"] == "request_ended"
    wait_until(lambda: "ended: the request was ended by root" in caplog.text)
    assert "key alice: " in caplog.text


def test_openais_client_does_not_send_an_ended_request_again(team):
    engine, http = team
    engine.say("thinking", gate=threading.Event())
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="a")
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(client.chat.completions.create, model="scripted", **BODY)
        wait_until(lambda: listed(http, "a"))
        call(http, "a", "DELETE", f"/requests/{(name := listed(http, 'a')[0]['id'])}")
        with pytest.raises(openai.APIStatusError, match="ended by alice") as caught:
            reply.result()
    assert len(engine.requests) == 1 and caught.value.request_id == name


def test_an_id_that_two_keys_use_needs_the_keys_name(team):
    with held(team, "a") as (first, _), held(team, "b") as (second, _):
        assert call(team[1], "r", "DELETE", "/requests/job").status_code == 409
        assert call(team[1], "a", "DELETE", "/requests/job?key=bob").status_code == 404
        assert main(["ps", str(team[1].base_url), "--api-key=r", "--end=job", "--of=bob"]) == 0
        assert second.cancelled.is_set() and not first.cancelled.is_set()


def test_token_counts_are_labelled_by_key_and_shown_to_their_own(team):
    engine, http = team
    engine.say("XYZ", cached_tokens=2)
    call(http, "a", "POST", "/v1/completions", json={"prompt": [5] * 9})

    def counts(key):
        lines = call(http, key, "GET", "/metrics").text.splitlines()
        own = (line.split() for line in lines if line.startswith("leadout:key_"))
        return [(name.split('key="')[1].split('"')[0], float(count)) for name, count in own]

    wait_until(lambda: counts("a") == [("alice", 9), ("alice", 2), ("alice", 4)])
    assert counts("b") == [("bob", 0)] * 3 and len(counts("r")) == 3 * 4


def test_ps_lists_and_steers(team, capsys, monkeypatch):
    engine, http = team
    monkeypatch.setenv("VLLM_API_KEY", "a")
    command = ["ps", str(http.base_url)]
    assert main(command) == 0 and capsys.readouterr().out == "No request is running.\n"
    with held(team, "a"):
        assert main(command) == 0
        assert ["job", "alice", "reasoning"] in [
            line.split()[:3] for line in capsys.readouterr().out.splitlines()
        ]
        assert main([*command, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["requests"][0]["id"] == "job"
        assert main([*command, "--answer", "job"]) == 0 and engine.requests[0].status.wants_answer
        assert main([*command, "--end", ""]) == 2
        assert main([*command, "--end", "other"]) == 1
        assert "no request with that id" in capsys.readouterr().err


def test_a_real_engine_tells_waiting_from_prefill(tiny_model):
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 32}
    with closing(engines.start(tiny_model(), **options)) as engine, serving(engine) as http:
        rounds, observe = threading.Semaphore(0), engine._pacer.observe
        engine._pacer.observe = lambda *each: (rounds.acquire(timeout=30), observe(*each))
        body = {"prompt": [5] * 200, "max_tokens": 1}
        with ThreadPoolExecutor(2) as threads:
            for count in (1, 2):
                threads.submit(http.post, "/v1/completions", json=body)
                wait_until(
                    lambda count=count: engine._stats.running + engine._stats.waiting == count
                )
            rounds.release(2)
            wait_until(lambda: listed(http, "any")[0]["computed_tokens"] == 64)
            first, second = listed(http, "any")
            rounds.release(100)
    assert (first["phase"], first["key"], second["phase"]) == ("prefill", "anyone", "waiting")
    assert first["tokens_per_second"] > 0 and second["tokens_per_second"] is None


def test_the_log_says_where_a_prompt_parts_from_its_keys_conversation(tiny_model, caplog):
    caplog.set_level("INFO", "leadout.server")
    first = tiny.random_tokens(300)
    edited = [*first[:200], 5, 5, *first[200:]]
    with closing(engines.start(tiny_model())) as engine, serving(engine, named_keys=KEYS) as http:
        for key, prompt in (("a", first), ("a", first * 2), ("b", edited), ("a", edited)):
            call(http, key, "POST", "/v1/completions", json={"prompt": prompt, "max_tokens": 1})
        wait_until(lambda: caplog.text.count("prompt tokens") == 4)
    lines = [line for line in caplog.messages if "prompt tokens" in line]
    assert ["parts" in line for line in lines] == [False, False, False, True]
    assert "it parts from a cached conversation near token 192" in lines[3]
