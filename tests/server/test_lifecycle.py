import json
import logging
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from leadout.errors import CheckpointError, LeadoutError, OptionError, OverloadedError
from leadout.server import generation, run
from leadout.server.settings import ServerSettings
from support.scripted import MODEL, PATIENCE_SECONDS, ScriptedEngine, serving, wait_until

HI = [{"role": "user", "content": "hi"}]


def settings(**options):
    return ServerSettings(**{"served_model_names": (MODEL,), "port": 0, **options})


@contextmanager
def raw_post(http, body, missing_bytes=0):
    content = json.dumps(body)
    length = len(content) + missing_bytes
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall((head + content).encode())
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_cancels_every_choice_even_before_any_token(engine, http, stream):
    scripts = [engine.say(gate=threading.Event()) for _ in range(2)]
    with raw_post(http, {"prompt": "x", "n": 2, "stream": stream}):
        wait_until(lambda: len(engine.requests) == 2)
        assert not any(script.cancelled.is_set() for script in scripts)
    assert all(script.cancelled.wait(PATIENCE_SECONDS) for script in scripts)


def test_a_client_that_leaves_during_its_upload_is_no_error(tmp_path, caplog):
    caplog.set_level(logging.INFO, "leadout.server.access_log")
    with serving(ScriptedEngine(tmp_path)) as http:
        with raw_post(http, {"prompt": "x"}, missing_bytes=9):
            http.get("/health")
        wait_until(lambda: "/v1/completions 499" in caplog.text)
    assert {record.levelno for record in caplog.records} == {logging.INFO}


@pytest.mark.parametrize(
    "failure", [{"refusal": OverloadedError("full")}, {"error": LeadoutError("failed")}]
)
def test_one_choices_failure_cancels_the_others(engine, http, failure):
    running = engine.say(gate=threading.Event())
    engine.say(**failure)
    assert http.post("/v1/completions", json={"prompt": "x", "n": 2}).is_server_error
    assert running.cancelled.wait(PATIENCE_SECONDS)


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        (
            "/v1/chat/completions",
            {"messages": HI},
            '"delta":{},"logprobs":null,"finish_reason":null',
        ),
        ("/v1/completions", {"prompt": "hi"}, ": keep-alive"),
        ("/v1/responses", {"input": "hi"}, "event: response.in_progress"),
        ("/v1/messages", {"messages": HI}, "event: ping"),
    ],
)
def test_a_silent_stream_is_kept_alive(engine, http, monkeypatch, path, body, sign):
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.005)
    gate = engine.say(gate=threading.Event()).gate
    signs = 0
    with http.stream("POST", path, json=body | {"stream": True}) as response:
        for line in response.iter_lines():
            signs += sign in line
            if signs == 3:
                gate.set()
    assert signs >= 3


def serve_beside(client, engine, caplog):
    """Run `serve` on this thread, where signals arrive, and `client` against it on another."""
    caplog.set_level(logging.INFO, "leadout.server.run")

    def connect():
        wait_until(lambda: "Serving scripted at" in caplog.text)
        url = caplog.messages[-1].split()[-1]
        with httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False) as http:
            try:
                return client(http)
            except BaseException:
                engine.close()
                raise

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(connect)
        run.serve(settings(), lambda: engine)
        return result.result()


def refuses_connections(http):
    with socket.socket() as probe:
        return probe.connect_ex((http.base_url.host, http.base_url.port)) != 0


@pytest.mark.parametrize(
    ("then", "last_words"),
    [("finish", '"finish_reason":"stop"'), ("signal", "shutting down"), ("wait", "shutting down")],
)
def test_a_signal_drains_running_requests(tmp_path, caplog, monkeypatch, then, last_words):
    if then == "wait":
        monkeypatch.setattr(run, "DRAIN_SECONDS", 0)
    engine = ScriptedEngine(tmp_path)
    gate = engine.say("text", gate=threading.Event()).gate

    def client(http):
        with http.stream("POST", "/v1/completions", json={"prompt": "x", "stream": True}) as reply:
            signal.raise_signal(signal.SIGTERM)
            wait_until(lambda: refuses_connections(http))
            if then == "finish":
                gate.set()
            elif then == "signal":
                signal.raise_signal(signal.SIGINT)
            return reply.read().decode()

    assert last_words in serve_beside(client, engine, caplog)
    assert not engine.alive


def test_the_server_fails_when_its_engine_dies(tmp_path, caplog):
    engine = ScriptedEngine(tmp_path)
    with pytest.raises(LeadoutError, match="engine stopped"):
        serve_beside(lambda http: engine.close(), engine, caplog)


@pytest.mark.parametrize(("loads", "status"), [(True, 200), (False, 503)])
def test_health_is_503_while_loading_and_other_requests_wait(tmp_path, monkeypatch, loads, status):
    engine, listener = ScriptedEngine(tmp_path), run.bind("127.0.0.1", 0)
    monkeypatch.setattr(run, "bind", lambda *address: listener)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    early = []

    def load():
        early.append(pool.submit(http.get, "/v1/models"))
        early[0].add_done_callback(lambda _: engine.close())
        for _ in range(20):
            health = http.get("/health")
            assert (health.status_code, "is loading" in health.text) == (503, True)
            assert http.get("/v1/health").status_code == 503
        assert not early[0].done()
        if not loads:
            raise CheckpointError("no model")
        return engine

    with (
        httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False) as http,
        ThreadPoolExecutor(1) as pool,
        pytest.raises(LeadoutError, match="engine stopped" if loads else "no model"),
    ):
        run.serve(settings(), load)
    assert early[0].result().status_code == status


def test_a_taken_port_is_refused_before_the_model_loads():
    with run.bind("127.0.0.1", 0) as first:
        port = first.getsockname()[1]
        with pytest.raises(OptionError, match=f"port {port} .* in use"):
            run.serve(settings(port=port), lambda: pytest.fail("the model was loaded"))


@pytest.mark.parametrize(
    ("host", "keys", "warned"),
    [("0.0.0.0", (), True), ("0.0.0.0", ("k",), False), ("127.0.0.1", (), False)],
)
def test_a_public_address_without_a_key_is_warned_of(caplog, monkeypatch, host, keys, warned):
    class Reserved(socket.socket):
        def getsockname(self):
            return host, 8000

    def load():
        raise CheckpointError("no model")

    monkeypatch.setattr(run, "bind", lambda *address: Reserved())
    with pytest.raises(CheckpointError):
        run.serve(settings(host=host, api_keys=keys), load)
    assert ("--api-key" in caplog.text) == warned


@pytest.mark.parametrize(("keys", "line"), [((), "API keys: off"), (("a", "b"), "keys: on (2)")])
def test_the_log_says_whether_keys_are_on_before_the_model_loads(caplog, keys, line):
    def load():
        raise CheckpointError("no model")

    caplog.set_level(logging.INFO, "leadout.server.run")
    with pytest.raises(CheckpointError, match="no model"):
        run.serve(settings(api_keys=keys), load)
    assert line in caplog.text


@pytest.mark.parametrize("template", ["404: Not Found", "{% for"])
def test_a_given_template_is_refused_before_the_model_loads(template):
    with pytest.raises(OptionError, match="the given chat template"):
        run.serve(settings(chat_template=template), pytest.fail)
