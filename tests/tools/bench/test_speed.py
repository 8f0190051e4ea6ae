import hashlib
import json
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.cli.flags import table
from leadout.tools.bench import host, launch, submission
from leadout.tools.bench.harmless import Harmless
from leadout.tools.bench.prompts import Prompts
from leadout.tools.bench.results import ServerInfo
from support.simulated_server import URL, Turn

GIB = 2**30
COMMAND = (
    "vllm serve org/model-NVFP4 --revision 0761412 --api-key s3cr3t-one s3cr3t-two -tp 2 "
    "--kv_cache_dtype=fp8 --gpu-memory-utilization .76 --no-enable-prefix-caching "
    """--speculative-config '{"model": "org/drafter", "num_speculative_tokens": 15}'"""
)


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """A DGX Spark that runs COMMAND. The list holds what is available, as time passes."""
    available = [20 * GIB]

    class Process:
        def name(self):
            return "vllm"

        def cmdline(self):
            return ["/home/me/venv/bin/python3", *shlex.split(f"/home/me/venv/bin/{COMMAND}")]

    monkeypatch.setattr(host, "_listener", lambda port: Process())
    monkeypatch.setattr(host, "_cpu", lambda: "Cortex")
    monkeypatch.setattr(host, "_output", lambda *_: "NVIDIA GB10, [N/A]")
    monkeypatch.setattr(
        host, "available_bytes", lambda: available.pop(0) if available[1:] else available[0]
    )
    return available


def speed(bench, *words, url=URL):
    sizes = ("--prompt-tokens", 300, "--max-tokens", 21)
    return bench("speed", url, *sizes, "--json", "-o", "run.json", *words)


def submitted():
    return json.loads(Path("run.localmaxxing.json").read_text())


def test_the_leaderboards_seven_samples_give_its_figures(bench, server):
    rates = (21.6, 29.2, 18.2, 20.1, 40.1, 22.6, 20.0)
    first_ms = (3686.77, 3480.58, 3567.17, 3456.60, 3488.54, 3457.77, 3492.21)
    # After the first token, 93 rounds of 11.
    server.play(
        *(
            Turn(first_token_seconds=ms / 1000, round_seconds=11 / rate, window=15, accepts=(10,))
            for rate, ms in zip(rates, first_ms, strict=True)
        )
    )
    result = bench("speed", URL, "--json", "-o", "run.json").result
    (row,) = result["rows"]
    assert [(s["prompt_tokens"], s["completion_tokens"]) for s in result["samples"]] == [
        (8192, 1024)
    ] * 7
    assert [s["decode_tokens_per_second"] for s in result["samples"]] == pytest.approx(rates)
    assert row["decode_tokens_per_second"] == pytest.approx(
        {"median": 21.6, "mean": 24.54, "min": 18.2, "max": 40.1, "samples": 7}, abs=0.005
    )
    record = submitted()
    assert (record["tokSOut"], record["ttftMs"], record["tokSPrefill"]) == (21.6, 3488.54, 2348.3)
    assert record["tokSTotal"] == pytest.approx(180.7, abs=0.4)


def test_no_two_prompts_share_a_first_block_but_their_hashes_stand(bench, server):
    first, second = speed(bench).result, speed(bench, "-o", "again.json").result
    assert len({body["messages"][0]["content"][:9] for body in server.bodies}) == 14
    assert all(body["ignore_eos"] for body in server.bodies)
    hashes = [sample["prompt_sha256"] for sample in first["samples"]]
    assert len(set(hashes)) == 7 and hashes == [s["prompt_sha256"] for s in second["samples"]]


def test_the_prompts_change_only_with_their_version():
    prompts = Prompts.load()
    texts = [subject.messages(2000, "1") for subject in prompts.subjects.values()]
    texts += [prompts.at_depth(kind, 2000) for kind in prompts.spec]
    digest = hashlib.sha256(json.dumps(texts).encode()).hexdigest()
    assert "$" not in json.dumps(texts)
    assert (prompts.version, digest[:16]) == (1, "9738ed00b9b8d2d9")


def test_a_sweep_runs_whole_waves(bench, server):
    result = speed(bench, "--concurrency", "4,1").result
    assert server.most_running == 4 and submitted()["batchSize"] == 1
    assert [(row["concurrency"], row["requests"]) for row in result["rows"]] == [(1, 7), (4, 8)]
    throughput = [row["throughput_tokens_per_second"] for row in result["rows"]]
    assert throughput == pytest.approx([21 / 2.5, 4 * 21 / 2.5])
    # The server's counters cannot be shared out among requests that overlap.
    assert {sample["drafts"]["drafted"] for sample in result["samples"][7:]} == {None}


def test_the_submission_describes_the_server_and_holds_no_secret(bench, server, monkeypatch):
    server.key = "s3cr3t-one"
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    server.play(Turn(window=4, accepts=(1,)))
    outcome = speed(bench, "--extra-body.api_key", "s3cr3t-3", url=f"{URL}/v1?key=s3cr3t-4")
    record, flags = submitted(), submitted()["engineFlags"]
    assert "s3cr3t" not in outcome.err + "".join(path.read_text() for path in Path().iterdir())
    assert {request.url.host for request in server.requests} == {"127.0.0.1"}
    assert [record[name] for name in ("hfId", "modelRevision", "quantization", "engineName")] == [
        *("org/model-NVFP4", "0761412", "NVFP4", "vllm")
    ]
    assert (record["hardware"]["hwClass"], record["hardware"]["chipFamily"]) == ("UNIFIED", "GB10")
    assert flags.pop("commandSnippet").startswith("vllm serve org/model-NVFP4 --revision")
    assert flags == {
        "tensorParallel": 2,
        "kvCacheDtype": "fp8",
        "gpuMemUtil": 0.76,
        "prefixCaching": False,
        "specDraftModel": "org/drafter",
        "specNumTokens": 15,
        "specDecoding": True,
        "specDraftTokens": 40,
        "specAcceptedTokens": 10,
        "specAcceptanceRate": 0.25,
        "specMeanAcceptedLength": 2,
        "temperature": 0,
    }
    prompt = server.bodies[-1]["messages"][-1]["content"]
    assert record["promptSha256"] == hashlib.sha256(prompt.encode()).hexdigest()
    assert record["outputSha256"] == hashlib.sha256(record["outputSample"].encode()).hexdigest()


def test_this_machine_is_not_passed_off_as_a_remote_one(bench, server, machine):
    machine[:] = [0]
    server.model = "served"
    result = speed(bench, url="http://spark.invalid").result
    assert [result[name] for name in ("hardware", "command", "lowest_available_bytes")] == [
        None
    ] * 3
    assert submitted()["hardware"] is None and "another machine" in result["notes"][0]
    assert result["submission_needs"] == ["hfId", "hardware", "quantization"]


def test_nor_as_the_far_end_of_a_tunnel(bench, server, monkeypatch):
    monkeypatch.setattr(host, "_listener", lambda _: type("Ssh", (), {"name": lambda _: "ssh"})())
    assert speed(bench).result["hardware"] is None


def test_the_user_states_what_the_server_does_not_tell(bench, server):
    stated = {
        "hardware": {"hwClass": "DISCRETE_GPU", "gpuName": "RTX PRO 6000", "vramGb": 96},
        "engineFlags": {"commandSnippet": "HF_TOKEN=s3cr3t llama-server \\\n -m a.gguf -ngl 99"},
    }
    outcome = speed(
        bench, "--submission", json.dumps(stated), "--submission.modelRevision", 1234567
    )
    record = submitted()
    assert record["hardware"] == stated["hardware"] and record["modelRevision"] == "1234567"
    assert record["engineFlags"]["gpuLayers"] == 99
    assert "s3cr3t" not in json.dumps(record) + outcome.out


def test_the_run_stops_at_the_memory_floor_and_keeps_its_samples(bench, server, machine):
    machine[:] = [20 * GIB] * 80 + [11 * GIB]  # for 8 s, in which a warm-up and two replies end
    outcome = speed(bench, "--memory-floor", "12GiB")
    saved = json.loads(Path("run.json").read_text())
    assert outcome.status == 1 and "fell to 11.00 GiB, under the floor of 12.00" in outcome.err
    assert (saved["complete"], len(saved["samples"])) == (False, 2)
    assert saved["lowest_available_bytes"] == 11 * GIB and saved["submission_file"] is None


def test_a_failed_sample_is_kept_without_figures_and_stops_the_submission(bench, server):
    server.play(Turn(), Turn(halfway=b""), Turn())
    outcome = speed(bench)
    row, cut = outcome.result["rows"][0], outcome.result["samples"][1]
    assert outcome.status == 1 and "1 of 7 requests failed" in outcome.err
    assert (cut["first_token_ms"], cut["decode_tokens_per_second"]) == (None, None)
    assert row["first_token_ms"]["samples"] == 6 and row["throughput_tokens_per_second"] is None
    assert not Path("run.localmaxxing.json").exists()


def test_doubtful_samples_say_so(bench, server):
    usage = {"prompt_tokens": 300, "completion_tokens": 21}
    cached = {"usage": usage | {"prompt_tokens_details": {"cached_tokens": 288}}}
    server.play(Turn("So short."), Turn(f"{'ab' * 20} " * 21), Turn(totals=cached))
    notes = [" ".join(sample["notes"]) for sample in speed(bench).result["samples"]]
    assert "ended short" in notes[0] and "cycle" in notes[1] and "was cached" in notes[2]


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m --api-key=SECRET --port 1",
        "vllm serve m --api_key SECRET SECRET --port 1",
        "vllm serve m --api-k -SECRET --port 1",
        "llama-server -hft SECRET --api-key SECRET,SECRET --port 1",
        "docker run -e HF_TOKEN=SECRET --env=VLLM_API_KEY=SECRET image --hf-token SECRET --port 1",
        "vllm serve https://me:SECRET@host/m?signature=SECRET --port 1",
        """vllm serve m --loader '{"s3": {"secret_access_key": "SECRET"}}' --port 1""",
        """vllm serve m --loader='{"tokens": 1, "password": ["SECRET"]}' --port 1""",
        "vllm serve m --loader.access_key SECRET --port 1",
        "sh -c 'vllm serve m --api-key SECRET' --port 1",
        "vllm serve m --other hf_SECRETSECRETSECRET --port 1",
        "vllm serve hf_SECRETSECRETSECRET --port 1",
        "vllm serve m --wandb SECRET --licence=SECRET -pSECRET --SECRET --port 1",
        "PIN=SECRET vllm serve m SECRET --enforce-eager SECRET --port 1",
        "vllm serve m --otlp-traces-endpoint https://host/SECRET/vllm --port 1",
        "llama-server -m https://host/SECRET/a.gguf --port 1",
        """vllm serve m -sc '{"model": "d", "pin": "SECRET", "SECRET": 1}' --port 1""",
        """vllm serve m -sc '{"model": {"a": "SECRET"}, "method": ["SECRET"]}' --port 1""",
        """vllm serve m -sc '{"pin": SECRET' -sc.pin SECRET --loader.model SECRET --port 1""",
    ],
)
def test_secrets_are_taken_out_of_a_command(command):
    clean = Harmless().command(shlex.split(command))
    assert "SECRET" not in clean and clean.endswith("--port 1")
    assert "***" in clean and "***" not in launch.settings(clean).values()


def test_a_secret_under_an_unusual_name_is_not_submitted(bench, server):
    command = "vllm serve m --tenant s3cr3t --max-num-seqs 4"
    extra = json.dumps({"tenant": "s3cr3t", "top_k": 5})
    outcome = speed(
        bench, "--submission.engineFlags.commandSnippet", command, "--extra-body", extra
    )
    record = submitted()
    assert "s3cr3t" not in json.dumps(record) and '"top_k": 5' in record["notes"]
    assert record["engineFlags"]["commandSnippet"] == "vllm serve m '***' --max-num-seqs 4"
    assert "not known to be harmless" in outcome.result["notes"][0]


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve org/m --served-model-name m --enable-auto-tool-choice --tool-call-parser p "
        """--speculative-config '{"model":"org/d","num_speculative_tokens":15}' """
        """--override-generation-config '{"temperature":0.7,"top_p":0.95}' """
        "--max-model-len 262144 --gpu-memory-utilization 0.76 --host 0.0.0.0 --port 8000",
        "llama-server -hf org/m:Q4_K_M -ngl all -fa on -c 32768 -n -1 -ot exps=CPU --no-mmap",
        "python -m leadout serve m --kv_cache_dtype=fp8 -sc.method ngram --expert-memory-bytes 12G",
    ],
)
def test_a_harmless_command_is_written_whole(command):
    assert Harmless().command(shlex.split(command)) == command


def test_leadouts_flags_that_change_its_speed_are_known():
    titles = ("model", "memory and batching", "experts beyond the memory", "speculation")
    names = [flag.name for title in titles for flag in table.INFERENCE[title]]
    assert [name for name in names if Harmless().command([name]) != name] == ["--kv-cache-dir"]


@given(st.text("ab'\"$ ;`\n=", max_size=8))
def test_a_name_reaches_a_shell_unchanged(name):
    words = ["vllm", "--max-num-batched-tokens", "8", "--tokenizer", name]
    line = Harmless().command(words)
    echoed = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, text=True)
    assert echoed.stdout.split("\0")[:-1] == words
    assert launch.engine_flags(line) == {"commandSnippet": line}


@pytest.mark.parametrize(
    ("checkpoint", "expected"),
    [
        (f"/c/models--o--m-FP8/snapshots/{'a' * 40}", ("o/m-FP8", "a" * 40, "FP8")),
        ("models/granite-Q4_K_M.gguf", (None, None, "Q4_K_M")),
        ("org/model", ("org/model", None, None)),
    ],
)
def test_a_checkpoint_is_identified_only_as_far_as_its_name_tells(checkpoint, expected):
    server = ServerInfo(url=URL, model="served", checkpoint=checkpoint)
    assert tuple(submission.identify(server, None).values()) == expected
