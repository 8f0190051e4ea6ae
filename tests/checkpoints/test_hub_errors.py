"""A refusal of the Hub keeps its cause, and a limit on requests is waited out."""

import logging
import time

import pytest
from huggingface_hub import constants

from leadout.checkpoints.locate import locate
from leadout.errors import CheckpointError
from support import mock_hub
from support.mock_hub import COMMIT

NAME, GGUF = "tiny/model", "tiny/gguf"
FINE_GRAINED = "Please enable access to public gated repositories in your token settings"


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny_model):
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf/m-Q8_0.gguf").write_bytes(b"GGUF")
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.folders = {NAME: tiny_model(), GGUF: tmp_path / "gguf"}
        yield hub


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(time, "sleep", (seconds := []).append)
    return seconds


@pytest.mark.parametrize("at", ["/api/", "/tree/", "/config.json", "/model.safetensors"])
@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (403, {"X-Error-Message": FINE_GRAINED}, f"denies access .403: {FINE_GRAINED}"),
        (403, {"X-Error-Code": "GatedRepo"}, "it is gated"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "valid token"),
        (429, {"Retry-After": "3600"}, "limits your requests .* in 3,600 seconds"),
        (503, {}, "an error .503"),
    ],
)
def test_a_refusal_is_named_at_every_request(hub, waits, at, status, headers, cause):
    hub.outage, hub.outage_at, hub.outage_headers = status, at, headers
    with pytest.raises(CheckpointError, match=cause):
        locate(NAME).peek_headers()


@pytest.mark.parametrize("model", [NAME, f"{GGUF}:Q8_0"])
@pytest.mark.parametrize(
    "headers",
    [{"RateLimit": '"api";r=0;t=55'}, {"RateLimit": '"api";r=9;t=1', "Retry-After": "55"}],
)
def test_a_limit_is_waited_out_unless_the_model_is_cached(hub, waits, model, headers):
    hub.outage, hub.outage_headers, hub.outage_lasts = 429, headers, 1
    locate(model).fetch_weights()
    assert waits == [56]
    hub.outage_lasts = 100
    assert locate(model).commit == COMMIT
    assert waits == [56]


def test_a_limit_that_stays_ends_the_waiting(hub, waits):
    hub.outage, hub.outage_headers = 429, {"Retry-After": "5"}
    with pytest.raises(CheckpointError, match="try again in 5 seconds"):
        locate(f"{GGUF}:Q8_0")
    assert waits == [6, 6]


@pytest.mark.parametrize(
    ("outage", "cause"),
    [
        (None, "no such repository"),
        ("offline", "HF_HUB_OFFLINE"),
        ("drop", "out of reach"),
        (200, "sign in to the network"),
        (401, "valid token"),
    ],
)
@pytest.mark.parametrize("name", ["models/lagnua", "lagnua"])
def test_a_mistyped_folder_is_named_whatever_the_hub_does(hub, monkeypatch, name, outage, cause):
    hub.outage = outage
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    with pytest.raises(CheckpointError, match=f"{name}: there is no such folder, and .*{cause}"):
        locate(name)


def test_the_client_has_nothing_to_warn_of(hub, caplog, monkeypatch, tmp_path):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    for model in (NAME, GGUF):
        locate(model).fetch_weights()
    (tmp_path / "gguf/m-Q8_0.gguf").rename(tmp_path / "gguf/README.md")
    hub.folders["tiny/empty"] = tmp_path / "gguf"
    with pytest.raises(CheckpointError, match=r"no config\.json"):
        locate("tiny/empty")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
