import logging
import socket

import pytest

from leadout.server.app import create_app
from leadout.server.hosts import OwnNames
from leadout.server.page import FILES, STATUS_PATH
from leadout.server.settings import ServerSettings
from leadout.server.store.shelf import Store
from support.scripted import MODEL, ScriptedEngine, serving

PROMPT = {"prompt": "hi"}


def test_a_key_guards_every_route_but_health_and_the_pages_files(tmp_path):
    engine = ScriptedEngine(tmp_path)
    settings = ServerSettings(served_model_names=(MODEL,))
    routes = create_app(settings, engine, Store(settings)).routes
    with serving(engine, api_keys=("one", "two")) as http:
        for route in routes:
            response = http.request(min(route.methods), route.path)
            assert response.status_code == (200 if route.path in ("/health", *FILES) else 401), (
                route.path
            )
        assert http.get("/health/../metrics").status_code == 401
        for name, value, status in (
            ("authorization", "Bearer one", 200),
            ("authorization", "bearer two", 200),
            ("x-api-key", "two", 200),
            ("authorization", "Bearer on", 401),
            ("authorization", "Basic one", 401),
            ("x-api-key", "é".encode(), 401),
        ):
            assert http.get("/v1/models", headers={name: value}).status_code == status
        assert http.post("/v1/messages").json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("http://localhost:8000", "localhost:8000", 200),
        ("http://[::1]:8000", "[::1]:8000", 200),
        ("https://site.example", "localhost:8000", 403),
        ("http://localhost:3000", "localhost:8000", 403),
        ("http://rebound.example:8000", "rebound.example:8000", 403),
        ("null", "localhost:8000", 403),
        ("http://[", "localhost:8000", 403),
    ],
)
def test_only_the_servers_own_pages_may_use_it(engine, http, origin, host, status):
    response = http.post("/v1/completions", json=PROMPT, headers={"origin": origin, "host": host})
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers
    assert len(engine.requests) == (status == 200)


def test_allowed_origins_pass_the_preflight_without_a_key(tmp_path):
    origin = {"origin": "https://site.example"}
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    with serving(
        ScriptedEngine(tmp_path), allowed_origins=(origin["origin"],), api_keys=("k",)
    ) as http:
        assert http.options("/v1/completions", headers=origin | asking).status_code == 200
        response = http.post("/v1/completions", json=PROMPT, headers=origin | {"x-api-key": "k"})
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == origin["origin"]
        assert http.get("/version", headers={"origin": "https://other.example"}).status_code == 403


@pytest.mark.parametrize("log_requests", [True, False])
def test_the_access_log_has_counts_but_no_text_and_no_quiet_paths(tmp_path, caplog, log_requests):
    caplog.set_level(logging.INFO, "leadout.server.access_log")
    with serving(
        ScriptedEngine(tmp_path), quiet_paths=("/health",), log_requests=log_requests
    ) as http:
        http.get("/health")
        http.post("/v1/completions", json={"prompt": "zqzq"})
    assert len(caplog.messages) == log_requests
    assert ("POST /v1/completions 200" in caplog.text) == log_requests
    assert ("4 prompt tokens" in caplog.text) == log_requests
    assert "zqzq" not in caplog.text


def test_without_a_key_a_page_under_a_foreign_name_reads_nothing(http):
    for host in ("rebound.example:8000", "localhost.example", "127.0.0.1.example", "nas", "["):
        for path in ("/v1/models", "/props", "/metrics", "/version", STATUS_PATH):
            assert http.get(path, headers={"host": host}).status_code == 403
        assert http.head("/props", headers={"host": host}).status_code == 403
    for host in (
        "LOCALHOST.",
        "[::1]:80",
        "10.0.0.7",
        socket.gethostname(),
        "host.docker.internal",
    ):
        assert http.get("/props", headers={"host": host}).status_code == 200
    # Neither can come from a page and tell it anything.
    proxied = {"host": "proxy.example"}
    assert http.get("/health", headers=proxied).status_code == 200
    assert http.post("/v1/completions", json=PROMPT, headers=proxied).status_code == 200


@pytest.mark.parametrize(
    "options", [{"api_keys": ("k",)}, {"allowed_origins": ("https://proxy.example",)}]
)
def test_a_key_or_a_listed_origin_admits_a_proxys_name(tmp_path, options):
    with serving(ScriptedEngine(tmp_path), **options) as http:
        response = http.get("/props", headers={"host": "proxy.example", "x-api-key": "k"})
        assert response.status_code == 200


def test_a_server_on_the_network_also_has_the_networks_names():
    names = OwnNames(ServerSettings(served_model_names=(MODEL,), host="0.0.0.0"))
    assert all(host in names for host in ("leadout:8000", "box.lan", "box.local"))
    assert not any(host in names for host in ("box.lan.example", "rebound.example", ":80"))
