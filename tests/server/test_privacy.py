"""Neither another key nor the log learns what a prompt holds."""

import logging
import re
from contextlib import closing

import pytest

from support import engines
from support.scripted import ScriptedEngine, serving

TEXT = "the code is 7; " * 12
TURNS = [{"role": "user", "content": TEXT}]
# By route, a body and where its reply's usage counts the cached tokens.
ROUTES = {
    "/v1/chat/completions": ({"messages": TURNS, "max_tokens": 1}, "prompt_tokens_details"),
    "/v1/completions": ({"prompt": [TEXT, TEXT[::-1]], "max_tokens": 1}, "prompt_tokens_details"),
    "/v1/responses": ({"input": TEXT, "max_output_tokens": 1}, "input_tokens_details"),
    "/v1/messages": ({"messages": TURNS, "max_tokens": 1}, None),
}
SECRET = "zqzq"


@pytest.mark.parametrize("route", ROUTES)
def test_prefixes_are_shared_only_under_one_key_and_salt(tiny_model, route):
    body, details = ROUTES[route]

    def cached(headers, **fields):
        response = http.post(route, json=body | fields, headers=headers)
        assert "x-leadout-without-effect" not in response.headers
        usage = response.json()["usage"]
        return usage[details]["cached_tokens"] if details else usage["cache_read_input_tokens"]

    with (
        closing(engines.start(tiny_model())) as engine,
        serving(engine, api_keys=("a", "ab")) as http,
    ):
        callers = [("a", ""), ("ab", ""), ("a", "b"), ("a", "c"), ("ab", "c")]
        assert [cached({"x-api-key": key}, cache_salt=salt) for key, salt in callers] == [0] * 5
        for key, salt in callers:
            headers = {"authorization": f"Bearer {key}", "x-api-key": "wrong"}
            assert cached(headers, cache_salt=salt or None) >= 96


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_token_ids_are_reused_only_under_one_key_and_salt(tmp_path, tokenised, route):
    turns = [{"role": "user", "content": " ".join(map(str, range(9000)))}]
    body = {"input" if "responses" in route else "messages": turns, "max_tokens": 1}

    def reuses(key, **fields):
        tokenised.clear()
        http.post(route, json=body | fields, headers={"x-api-key": key}).raise_for_status()
        return sum(tokenised) < len(turns[0]["content"])

    with serving(ScriptedEngine(tmp_path, max_model_len=10**5), api_keys=("a", "ab")) as http:
        assert not reuses("a", cache_prompt=False)
        for expected in (False, True):
            found = [reuses("a"), reuses("ab"), reuses("a", cache_salt="b")]
            assert found == [expected] * 3
        assert not reuses("a", cache_prompt=False)


def test_the_salt_holds_on_a_server_without_keys(http, engine):
    for salt in ("a", "a", "b"):
        http.post("/v1/completions", json={"prompt": "x", "cache_salt": salt})
    first, again, other = (request.cache_salt for request in engine.requests)
    assert first == again != other


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ({"messages": [SECRET]}, "400 .* invalid_request in messages"),
        ({"messages": SECRET}, "400 .* invalid_request in messages"),
        ({"messages": [{"role": SECRET, "content": "x"}]}, "400"),
        ({"messages": [{"role": "user", "content": SECRET * 9000}]}, "context_length_exceeded"),
        ({"messages": TURNS, "logit_bias": {SECRET: 1}}, "invalid_request in logit_bias"),
        ({"messages": TURNS, "model": SECRET}, "404 .* model_not_found"),
    ],
)
def test_a_refusal_is_logged_without_the_body(tmp_path, caplog, body, note):
    caplog.set_level(logging.DEBUG, "leadout")
    with serving(ScriptedEngine(tmp_path)) as http:
        assert http.post("/v1/chat/completions", json=body).is_client_error
    assert re.search(note, caplog.text) and SECRET not in caplog.text
