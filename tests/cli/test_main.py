import io
import json
import logging
import os
import re
import signal
import subprocess
import sys

import httpx
import pytest
from rich.console import Console

from leadout.cli.commands import chat
from leadout.cli.main import main
from leadout.cli.terminal import loading_progress
from leadout.errors import CheckpointError


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("--help", "serve"),
        ("--version", "leadout "),
        ("serve m -h", "--speculative-config JSON"),
        ("chat --help", "--prompt"),
        ("serve m --dry-run", "  port: 8000\n"),
    ],
)
def test_reports(capsys, words, text):
    assert main(words.split()) == 0
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "no command given"),
        ("serv m", "did you mean serve?"),
        ("serve m --json", "--json needs --dry-run"),
        ("chat m --json", "--json needs --prompt"),
        ("chat m --port 1", "unknown flag --port"),
    ],
)
def test_misuse(capsys, words, message):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (CheckpointError("shard 3 is cut short"), 1, "leadout: error: shard 3 is cut short\n"),
        (OSError(28, "No space left on device"), 1, "No space left on device"),
        (MemoryError(), 1, "out of memory"),
        (ZeroDivisionError("oops"), 1, "unexpected ZeroDivisionError in test_main.py"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failure_is_a_message_and_a_status(capsys, monkeypatch, error, status, message):
    def fail(_):
        raise error

    monkeypatch.setattr(chat, "load_with_progress", fail)
    assert main(["chat", "m"]) == status
    printed = capsys.readouterr().err
    assert message in printed and "Traceback" not in printed


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_dry_run_masks_keys(capsys, monkeypatch, form):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    assert main(["serve", "m", "--dry-run", *form]) == 0
    printed = "".join(capsys.readouterr())
    assert '"***"' in printed and "hunter2" not in printed


def test_a_dry_run_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "leadout", "serve", "m", "--dry-run"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "leadout.cli.flags.settings" in imported
    assert not imported & {"torch", "fastapi", "huggingface_hub"}


def test_progress_is_a_few_lines_in_a_log_and_a_bar_on_a_terminal(caplog):
    caplog.set_level(logging.INFO, "leadout")
    screen = io.StringIO()
    for terminal in (False, True):
        console = Console(file=screen, force_terminal=terminal, _environ={})
        with loading_progress(console) as report:
            for done in range(101):
                report(done * 10**7, 10**9)
    shares = ("0.25", "0.50", "0.75", "1.00")
    assert caplog.messages == [f"Loading weights: {share} of 1.00 GB" for share in shares]
    assert "1.0/1.0 GB" in screen.getvalue()


def test_serve_and_chat_give_the_same_answer_from_a_checkpoint(tiny_model, capsys):
    shared = [str(tiny_model()), "--temp", "0", "-n", "8", "-c", "256"]
    assert main(["chat", *shared, "--prompt", "abc", "--json"]) == 0
    expected = json.loads(capsys.readouterr().out)

    command = [sys.executable, "-m", "leadout", "serve", *shared, "--port", "0", "--alias", "tiny"]
    environment = os.environ | {"VLLM_API_KEY": "key"}
    with subprocess.Popen(
        [*command, "--jinja"], env=environment, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            log = ""
            while not (url := re.search(r"Serving tiny at (\S+)", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            body = {"model": "tiny", "messages": [{"role": "user", "content": "abc"}]}
            with httpx.Client(base_url=f"{url[1]}/v1", trust_env=False, timeout=60) as client:
                refused = client.post("/chat/completions", json=body)
                client.headers["Authorization"] = "Bearer key"
                reply = client.post("/chat/completions", json=body).json()
        finally:
            server.send_signal(signal.SIGTERM)
            server.communicate()
    assert (refused.status_code, server.returncode) == (401, 0)
    assert log.count("--jinja") == 1
    assert reply["choices"][0]["message"]["content"] == expected["content"]
    assert reply["usage"]["completion_tokens"] == expected["completion_tokens"]
