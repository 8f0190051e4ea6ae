"""Addresses, keys, failures and files, which the three measuring commands share."""

import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest

from leadout.tools.bench.endpoint import Endpoint
from support.scripted import ScriptedEngine, serving
from support.simulated_server import URL, Turn

SMALL = {
    "spec": ("--depth", 0, "--max-tokens", 8),
    "speed": ("--prompt-tokens", 400, "--max-tokens", 8, "--memory-floor", 0),
    "loops": ("--requests", 4, "--max-tokens", 8),
}


@pytest.mark.parametrize(
    ("url", "root", "api"),
    [
        ("localhost:8000", "http://localhost:8000", "/v1"),
        (" HTTP://spark:8000/v1/ ", "http://spark:8000", "/v1"),
        ("https://me:pw@[::1]/llm/v1/chat/completions?key=k#x", "https://[::1]/llm", "/v1"),
        ("https://host/api/v4/chat/completions", "https://host/api/v4", ""),
    ],
)
def test_urls(url, root, api):
    endpoint = Endpoint.parse(url)
    assert (endpoint.root, endpoint.api) == (root, root + api)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("spec", "URL is missing"),
        ("spec ftp://me:s3cr3t@127.0.0.1:9", "URL must look like"),
        ("spec http://127.0.0.1:port", "URL must look like"),
        ("spec http://", "URL must look like"),
        ("spec URL --api-key s3cr3té", "a header cannot carry"),
        ("spec URL --depth 0,16,384", "whether 16,384 is one number or two"),
        ("spec URL --depth -1", "must be from 0"),
        ("spec URL --prompts poem", "must be one of filler"),
        ("spec URL --model other", "it serves org/model-NVFP4"),
        ("spec URL --extra-body.stream false", "cannot set stream"),
        ("speed URL --concurrency 0", "must be from 1"),
        ("speed URL --memory-floor 12", "such as 12GiB"),
        ("speed URL --prompt-tokens 64K", "do not fit the server's context"),
        ("speed URL --submission.hardware.vramGb lots", "hardware.vramGb"),
        ("loops URL --extra-body.seed 1", "use --seed"),
    ],
)
def test_misuse(bench, server, words, message):
    outcome = bench(*words.replace("URL", URL).split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err and "s3cr3t" not in outcome.err


def test_extra_fields_lie_over_each_request_and_the_url_may_come_last(bench, server):
    extra = '{"chat_template_kwargs": {"x": 1}, "top_k": 5, "return_token_ids": null}'
    assert bench("spec", "--extra-body", extra, "--depth", 0, URL).status == 0
    body = server.bodies[0]
    assert body["chat_template_kwargs"] == {"enable_thinking": False, "x": 1}
    assert body["top_k"] == 5 and "return_token_ids" not in body


def test_a_server_that_lists_no_model_needs_one_named(bench, server):
    server.missing = ("/v1/models",)
    assert "give --model" in bench("spec", URL).err
    assert bench("spec", URL, "--model", "mine", *SMALL["spec"]).status == 0
    assert server.bodies[0]["model"] == "mine"


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (Turn(halfway=b""), "the stream was cut off"),
        (Turn(halfway=b'data: {"choices": [{"del'), "the stream was cut off"),
        (Turn(halfway=b"data: [DONE]\n\n"), "the stream was cut off"),
        (Turn(halfway=httpx.ReadError("reset")), "the connection was cut off"),
        (Turn(halfway=httpx.ReadTimeout("")), "silent for 1800 s; raise --timeout"),
        (Turn(halfway=b'data: {"error": {"message": "CUDA fault"}}\n\n'), "error: CUDA fault"),
        (Turn(halfway=b'error: {"code": 500, "message": "no slot"}\n\n'), "error: no slot"),
        (Turn(halfway=b"data: " + b"[" * 9999 + b"\n"), "not a chat completion"),
        (Turn(halfway=b'data: {"usage": {"prompt_tokens": -1}}\n'), "not a chat completion"),
        (Turn("a b", finish_reason="abort"), "ended the reply with 'abort'"),
        (Turn(refusal=(503, {"detail": "\x1b[2J[red]s3cr3t-key"})), "503: \ufffd[2J[red]***"),
        (Turn(refusal=(200, {"choices": []})), "did not stream"),
    ],
)
def test_a_failed_request_has_a_message_and_no_figure(bench, server, turn, message):
    server.play(turn, Turn())
    outcome = bench("spec", URL, *SMALL["spec"], "-o", "run.json", "--api-key", "s3cr3t-key")
    failed, *others = json.loads(Path("run.json").read_text())["rows"]
    assert outcome.status == 1 and message in outcome.out and message in outcome.err
    known = {name for name, value in failed.items() if value not in (None, [])}
    assert known == {"prompt", "depth", "error"}
    assert all(row["stream_tokens_per_second"] for row in others) and len(others) == 3


def test_line_separators_inside_a_reply_do_not_split_its_event(bench, server):
    server.play(Turn("a\u2028b \x85 \U0001f600"))
    result = bench("loops", URL, *SMALL["loops"], "--json").result
    assert result["samples"][0]["content"] == "a\u2028b \x85 \U0001f600"


@pytest.mark.parametrize("command", SMALL)
def test_an_interrupted_run_keeps_its_samples(bench, server, command):
    on_disk = []

    def turn(_):
        if len(server.bodies) < 2:
            return Turn()
        on_disk.append(json.loads(Path("run.json").read_text()))
        return Turn(halfway=KeyboardInterrupt())

    server.turn = turn
    outcome = bench(command, URL, *SMALL[command], "-o", "run.json", "--json")
    assert outcome.status == 130 and outcome.result["stopped_because"] == "it was interrupted"
    for result in (*on_disk, outcome.result, json.loads(Path("run.json").read_text())):
        assert (len(result.get("samples", result["rows"])), result["complete"]) == (2, False)
    assert [path.name for path in Path().iterdir()] == ["run.json"]


@pytest.mark.parametrize("taken", ["run.json", "run.localmaxxing.json"])
def test_no_result_is_written_over(bench, server, taken):
    Path(taken).write_text("precious")
    outcome = bench("speed", URL, *SMALL["speed"], "-o", "run.json")
    assert outcome.status == 2 and f"{taken} exists" in outcome.err and not server.bodies
    assert Path(taken).read_text() == "precious"
    for _ in range(3):
        bench("spec", URL, *SMALL["spec"])
    assert len(list(Path().glob("leadout-spec-*.json"))) == 3


@pytest.mark.parametrize("command", SMALL)
def test_a_refused_connection(bench, command):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        outcome = bench(command, f"127.0.0.1:{unheard.getsockname()[1]}", "--json")
    assert (outcome.status, outcome.out) == (1, "") and not list(Path().iterdir())
    assert "cannot connect" in outcome.err and "connection refused" in outcome.err


def test_a_socket_that_closes_in_the_middle_of_a_stream(bench):
    class Cutting(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            event = b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))

        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Cutting) as cutting:
        threading.Thread(target=cutting.serve_forever, args=(0.01,), daemon=True).start()
        url = f"127.0.0.1:{cutting.server_port}"
        outcome = bench("loops", url, "--model", "m", "--requests", 1, "--json")
        cutting.shutdown()
    assert outcome.status == 1 and "the connection was cut off" in outcome.err
    assert outcome.result["samples"][0]["completion_tokens"] is None


def test_against_leadouts_own_server(bench, tmp_path_factory):
    engine = ScriptedEngine(tmp_path_factory.mktemp("scripted"))
    with serving(engine, api_keys=("right-key",)) as http:
        url = str(http.base_url)
        assert "needs a key (HTTP 401)" in bench("spec", url).err
        assert "refused the key (HTTP 401)" in bench("spec", url, "--api-key", "wrong").err
        engine.say("Warm.")
        engine.say("The quick brown fox jumps over the lazy dog again and again.", burst=4)
        words = (url, "--api-key", "right-key", "--json")
        (row,) = bench("spec", *words, "--depth", 500, "--prompts", "code").result["rows"]
        own = engine.stats().speculation.total()
        assert [request.speculate for request in engine.requests[1:3]] == [True, False]
        result = bench("speed", *words, "--prompt-tokens", 1000, "--max-tokens", 8).result
    assert (row["drafted"], row["accepted"], row["rounds"]) == (
        own.drafted,
        own.accepted,
        own.rounds,
    )
    assert row["drafted_per_position"][:5] == [own.rounds] * 4 + [0] and row["disturbed"] is False
    lengths = [len(request.prompt) for request in engine.requests[-7:]]
    assert [sample["prompt_tokens"] for sample in result["samples"]] == lengths
    assert all(980 <= length <= 1000 for length in lengths)
    assert result["server"]["engine"] == "leadout" and result["lowest_available_bytes"] > 0


def test_a_benchmark_imports_neither_torch_nor_the_engine():
    modules = ", ".join(
        f"leadout.tools.bench.{m}" for m in ("loops", "spec", "speed", "report.comparison")
    )
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {".".join(name.split(".")[1:3]) for name in loaded if name.startswith("leadout.")}
    assert ours == {"tools", "tools.bench", "errors"} and "torch" not in loaded
