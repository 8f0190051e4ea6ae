"""The figures in a request's line of the log."""

import re
import threading

import pytest

from leadout.engine.interface import GuardEvent
from leadout.errors import LeadoutError
from leadout.server import access_log
from support.scripted import events, wait_until

BODY = {"prompt": [5] * 40}


@pytest.fixture
def logged(caplog):
    caplog.set_level("INFO", access_log.log.name)

    def figures():
        wait_until(lambda: "40 prompt tokens" in caplog.text)
        line = caplog.text.partition("40 prompt tokens")[2].splitlines()[0]
        return re.sub(r"\d+\.\d\d s", "T", line)

    return figures


def test_a_stopped_request_keeps_its_cached_tokens(engine, http, logged):
    engine.say("XYZ", burst=9, cached_tokens=32, gate=threading.Event())
    with http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as response:
        next(line for line in response.iter_lines() if "XYZ" in line)
    assert (
        logged()
        == " (32 cached), waited T, first token after T, 3 generated, ended: the client left"
    )


def test_without_a_token_nothing_is_said_of_the_cache(engine, http, logged):
    engine.say(cached_tokens=32, error=LeadoutError("failed"))
    http.post("/v1/completions", json=BODY | {"stream": True})
    assert logged() == ", waited T, 0 generated, ended: the engine failed"


@pytest.mark.parametrize("choices", [1, 2])
def test_the_speed_is_the_engines_however_the_tokens_arrive(engine, http, logged, choices):
    for _ in range(choices):
        engine.say("XYZ", cached_tokens=32, decode_seconds=0.5)
    http.post("/v1/completions", json=BODY | {"n": choices})
    assert logged() == (
        f" (32 cached), waited T, first token after T, {4 * choices} generated at 6.0 tok/s, "
        "ended: stop"
    )


def test_every_line_of_a_request_has_its_id(engine, http, logged, caplog):
    caplog.set_level("INFO", "leadout.server")
    engine.say("XYZ", event=GuardEvent("cycle", "answer", "reported", 1))
    response = http.post("/v1/completions", json=BODY | {"odd": 1}, headers={"x-request-id": "a-1"})
    assert logged() and response.headers["x-request-id"] == engine.requests[0].id == "a-1"
    lines = [each.message for each in caplog.records if each.name.startswith("leadout.server")]
    assert len(lines) == 3 and all(line.startswith("[a-1] ") for line in lines)


@pytest.mark.parametrize("given", ["", "two words", "../up", "%0A", "x" * 129])
def test_an_id_that_a_log_or_a_path_cannot_carry_is_replaced(http, given):
    ids = {
        http.get(path, headers={"x-request-id": given}).headers["x-request-id"]
        for path in ("/health", "/nothing")
    }
    assert len(ids) == 2 and all(re.fullmatch("[0-9a-f]{12}", each) for each in ids)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": 7}, "top_p"),
        ({"stop": ["x"] * 99}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, "prompt"),
        ({"tool_choice": {"type": "function", "function": {"name": "my_secret"}}}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "my_secret x"}}]}, "tools"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "the output format"),
    ],
)
def test_a_refusals_line_names_the_field(http, caplog, fields, name):
    caplog.set_level("INFO", access_log.log.name)
    body = {"messages": [{"role": "user", "content": "Hi"}], **fields}
    assert http.post("/v1/chat/completions", json=body).status_code == 400
    wait_until(lambda: " 400 in " in caplog.text)
    assert caplog.text.endswith(f" in {name}\n") and "my_secret" not in caplog.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", {"prompt": "Hi", "max_tokens": 99}),
        ("chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 99}),
        ("responses", {"input": "Hi"}),
    ],
)
def test_a_reply_has_llama_cpps_timings_once(engine, http, path, body, stream):
    engine.say("XYZ", burst=2, cached_tokens=1, decode_seconds=0.5)
    response = http.post(f"/v1/{path}", json=body | {"stream": stream})
    replies = [each.get("response", each) for each in events(response)] or [response.json()]
    [timings] = (reply["timings"] for reply in replies if "timings" in reply)
    assert (timings["cache_n"], timings["prompt_n"]) == (1, len(engine.requests[0].prompt) - 1)
    assert (timings["predicted_n"], timings["predicted_ms"]) == (4, 500)
    assert (timings["predicted_per_second"], timings["draft_n_accepted"]) == (6, 2)
