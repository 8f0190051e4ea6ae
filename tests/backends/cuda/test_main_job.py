"""The README's Laguna command, from a stand-in for the Hub to an answer over HTTP."""

import json
import logging
import re
import shlex
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

pytest.importorskip("triton")

from leadout.speculation.drafters import dflash
from support import laguna_files, mock_hub, tiny
from support.gpu_bare import is_installed

pytestmark = pytest.mark.skipif(
    not all(map(is_installed, ("pydantic", "fastapi", "uvicorn", "xxhash", "cachetools"))),
    reason="the server's packages are not installed",
)

README = Path(__file__).parents[3] / "README.md"
TARGET, DRAFTER = "poolside/Laguna-S-2.1-NVFP4", "poolside/Laguna-S-2.1-DFlash"
COMMITS = {
    TARGET: "07614121b31898586430f189d27a25a0be310843",
    f"{DRAFTER}-NVFP4": "4cdcc6e9b29105e8ff5790885cadccbeb4f33f54",
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    target = laguna_files.write_narrow(tmp_path / "target")
    named = {"method": "dflash", "model": DRAFTER}
    tiny.edit_config(target, "generation_config.json", speculative_config=named)
    config = json.loads((target / "config.json").read_text())
    drafter = laguna_files.write_random_drafter(tmp_path / "d", config, layers=2, variant="laguna")
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as serving:
        serving.folders |= zip(COMMITS, (target, drafter), strict=True)
        serving.commits |= COMMITS
        yield serving


def test_the_readmes_command_answers_with_dflash(hub, tmp_path, monkeypatch, caplog):
    from leadout.cli.main import main

    [command] = re.findall(rf"leadout (serve {TARGET} .*)", README.read_text())
    words = shlex.split(command.replace("~", str(tmp_path)))
    caplog.set_level(logging.INFO, "leadout")
    ended, drafted, draft_from = threading.Event(), [], dflash.draft_from
    monkeypatch.setattr(
        dflash, "draft_from", lambda *call: drafted.append(call[1]) or draft_from(*call)
    )

    def ask():
        while not (address := re.search(r"Serving laguna at (\S+)", caplog.text)):
            assert not ended.wait(0.05), "the server did not start"
        try:
            messages = [{"role": "user", "content": "Write a haiku. " * 10}]
            body = {"model": "laguna", "messages": messages, "max_tokens": 12, "ignore_eos": True}
            return httpx.post(f"{address[1]}/v1/chat/completions", json=body, timeout=300).json()
        finally:
            signal.raise_signal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as client:
        asked = client.submit(ask)
        try:
            # By default the cache would take the whole card, which other tests share.
            assert main([*words, "--port", "0", "--kv-cache-memory-bytes", "64M"]) == 0
        finally:
            ended.set()
    assert asked.result()["usage"]["completion_tokens"] == 12
    assert drafted and all(picked[0].token >= 0 for picked in drafted)
    assert "Running on the cuda back end" in caplog.text and "dflash and ngram" in caplog.text
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert list((tmp_path / ".cache" / "leadout").iterdir())
