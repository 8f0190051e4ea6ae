"""The figures in a request's line of the log."""

import threading

import pytest

from leadout.errors import LeadoutError
from leadout.server import access_log
from support.scripted import wait_until

BODY = {"prompt": [5] * 40}


@pytest.fixture
def logged(caplog):
    caplog.set_level("INFO", access_log.log.name)

    def figures():
        wait_until(lambda: "40 prompt tokens" in caplog.text)
        return caplog.text.partition("40 prompt tokens")[2].splitlines()[0]

    return figures


def test_a_stopped_request_keeps_its_cached_tokens(engine, http, logged):
    engine.say("XYZ", burst=9, cached_tokens=32, gate=threading.Event())
    with http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as response:
        next(line for line in response.iter_lines() if "XYZ" in line)
    assert logged() == " (32 cached), 3 generated, unfinished"


def test_without_a_token_nothing_is_said_of_the_cache(engine, http, logged):
    engine.say(cached_tokens=32, error=LeadoutError("failed"))
    http.post("/v1/completions", json=BODY | {"stream": True})
    assert logged() == ", 0 generated, unfinished"


@pytest.mark.parametrize("choices", [1, 2])
def test_the_speed_is_the_engines_however_the_tokens_arrive(engine, http, logged, choices):
    for _ in range(choices):
        engine.say("XYZ", cached_tokens=32, decode_seconds=0.5)
    http.post("/v1/completions", json=BODY | {"n": choices})
    assert logged() == f" (32 cached), {4 * choices} generated at 6.0 tok/s"
