"""Routes, paths and encodings that the clients of vLLM and llama-server count on."""

import gzip
import json
import logging
import socket
import threading
import tracemalloc

import pytest
from uvicorn.config import HTTP_PROTOCOLS

from leadout.sampling.params import Grammar
from leadout.server.compression import zstd
from leadout.server.limits import MAX_BODY_BYTES
from support.scripted import MODEL, PATIENCE_SECONDS, ScriptedEngine, serving, wait_until

HI = [{"role": "user", "content": "hi"}]
BODY = json.dumps({"prompt": "zq"}).encode()
COMPRESSORS = {"gzip": gzip.compress, "zstd": zstd.compress}


def test_input_tokens_counts_what_a_response_would_take(engine, gpt):
    tools = [{"type": "function", "name": "now", "parameters": {}}]
    asked = {"model": MODEL, "instructions": "Be brief.", "tools": tools}
    asked["previous_response_id"] = gpt.responses.create(**asked, input="hi").id
    count = gpt.responses.input_tokens.count(**asked, input="more")
    assert (count.object, len(engine.requests)) == ("response.input_tokens", 1)
    assert count.input_tokens == gpt.responses.create(**asked, input="more").usage.input_tokens


def test_apply_template_gives_the_prompt_with_its_restored_reasoning(engine, http):
    engine.say("ponder</think>A long enough answer.")
    asked = [{"role": "user", "content": "spell </assistant> and <user>"}]
    http.post("/v1/chat/completions", json={"messages": asked})
    body = {"messages": [*asked, {"role": "assistant", "content": "A long enough answer."}, *HI]}
    text = http.post("/apply-template", json=body).json()["prompt"]
    http.post("/v1/chat/completions", json=body)
    assert text == engine.prompt() and "ponder" in text
    assert http.post("/apply-template", json={}).status_code == 400


def test_routes_are_served_with_and_without_v1(http):
    for path, body in (
        ("/chat/completions", {"messages": HI}),
        ("/chat/completions/input_tokens", {"messages": HI}),
        ("/completions", {"prompt": "hi"}),
        ("/responses", {"input": "hi"}),
        ("/responses/input_tokens", {"input": "hi"}),
        ("/messages", {"messages": HI}),
    ):
        bare, versioned = (http.post(each, json=body) for each in (path, f"/v1{path}"))
        assert bare.status_code == 200 and bare.json().keys() == versioned.json().keys()
    assert http.get("/models").json() == http.get("/v1/models").json()
    assert http.get("/v1/health").json() == http.get("/health").json() == {"status": "ok"}
    assert http.post("/messages").json()["type"] == "error"


@pytest.mark.parametrize("kept", ["", "/team/llm"])
def test_under_a_root_path_whether_or_not_the_proxy_keeps_it(tmp_path, caplog, kept):
    caplog.set_level(logging.INFO, "leadout.server.access_log")
    settings = {"root_path": "/team/llm", "api_keys": ("k",), "quiet_paths": ("/team/llm/health",)}
    with serving(ScriptedEngine(tmp_path), **settings) as http:
        for path in ("/", "/page/main.js", "/health", "/v1/health"):
            assert http.get(kept + path).status_code == 200
        for path in ("/models", "/v1/models", "/metrics", "/page/status"):
            assert http.get(kept + path).status_code == 401
            assert http.get(kept + path, headers={"x-api-key": "k"}).status_code == 200
        assert http.get("/team/llm").headers["location"] == "/team/llm/"
        for path in ("/team/llmhealth", "/team/llm/team/llm/health", "/team/health"):
            assert http.post(path).status_code == 401
    assert "GET /metrics 200" in caplog.text
    assert "GET /health" not in caplog.text and "/page/status" not in caplog.text


def test_a_404_says_what_is_served_and_a_405_which_method(http):
    response = http.post("/api/chat")
    assert response.status_code == 404
    for words in ("POST /api/chat is not", "Ollama", "POST /infill,", "GET /v1/models/{name},"):
        assert words in response.json()["error"]["message"]
    response = http.get("/infill")
    assert response.status_code == 405 and "here; use POST" in response.text


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_compressed_bodies(engine, http, encoding):
    compress = COMPRESSORS[encoding]

    def post(content):
        return http.post("/v1/completions", content=content, headers={"content-encoding": encoding})

    for content in (compress(BODY[:5]) + compress(BODY[5:]), compress(BODY.ljust(MAX_BODY_BYTES))):
        assert (post(content).status_code, engine.prompt()) == (200, "zq")
    for content in (BODY, compress(BODY)[:-3], compress(BODY)[:10] + b"\xff" * 20):
        assert f"not valid {encoding}" in post(content).json()["error"]["message"]
    assert "commas" in post(compress(b"," * 2**22)).text
    gigabyte = compress(b" " * 2**22) * 256
    tracemalloc.start()
    try:
        assert post(gigabyte).status_code == 413
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_BODY_BYTES
    finally:
        tracemalloc.stop()


def test_another_encoding_is_415(http):
    response = http.post("/tokenize", content=BODY, headers={"content-encoding": "br"})
    assert response.status_code == 415 and "gzip or zstd" in response.text


def test_an_offer_of_h2c_is_declined_quietly_whatever_is_installed(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(HTTP_PROTOCOLS, "auto", "absent:Protocol")
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    engine = ScriptedEngine(tmp_path)
    with serving(engine) as http:
        for _ in range(2):
            assert http.post("/v1/completions", content=BODY, headers=offer).status_code == 200
        script = engine.say("a", gate=threading.Event())
        headers = offer | {"host": "localhost", "content-length": len(BODY)}
        lines = ["POST /v1/completions HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as connection:
            connection.sendall("\r\n".join(lines).encode() + b"\r\n\r\n" + BODY)
            wait_until(lambda: len(engine.requests) == 3)
        assert script.cancelled.wait(PATIENCE_SECONDS)
    assert not caplog.records


def test_localhost_allows_this_machines_pages_on_any_port(tmp_path):
    asking = {"access-control-request-method": "POST"}
    with serving(ScriptedEngine(tmp_path), allowed_origins=("localhost",)) as http:
        for origin in ("http://localhost:3000", "https://127.0.0.1", "http://[::1]:1"):
            assert http.options("/infill", headers=asking | {"origin": origin}).status_code == 200
            response = http.get("/version", headers={"origin": origin})
            assert response.status_code == 200
            assert response.headers["access-control-allow-origin"] == origin
        for origin in ("http://localhost.example", "http://127x0.0.1", "null"):
            assert http.get("/version", headers={"origin": origin}).status_code == 403


def test_grammars_in_either_engines_fields(engine, http):
    gbnf, lark = '# yes\nroot ::= "a"', 'start: "b ::= c"'
    for fields, grammar in (
        ({"grammar": gbnf}, Grammar("gbnf", gbnf)),
        ({"guided_grammar": gbnf, "grammar": ""}, Grammar("gbnf", gbnf)),
        ({"structured_outputs": {"grammar": gbnf}}, Grammar("gbnf", gbnf)),
        ({"grammar": lark}, Grammar("lark", lark)),
        ({"json_schema": {}}, Grammar("json_schema", "{}")),
        ({"grammar": ""}, None),
    ):
        http.post("/v1/completions", json={"prompt": "x", **fields})
        assert engine.requests.pop().params.grammar == grammar
    chain = "start: a0\n" + "\n".join(f'a{n}: "x" a{n + 1}?' for n in range(5000))
    assert "may nest" in http.post("/v1/completions", json={"prompt": "x", "grammar": chain}).text
