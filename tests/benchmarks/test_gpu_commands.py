"""The commands around the cuda back end, each in a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.__main__ import main as run_benchmark
from benchmarks.gpu import command as benchmark
from leadout.cli.main import main

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("triton"), reason="Triton is not installed"
)


@pytest.mark.emulated
def test_tritons_interpreter_answers_as_the_reference(tiny_model, tiny_drafters):
    drafting = {"model": str(tiny_drafters["laguna"].folder), "num_speculative_tokens": 1}
    command = [sys.executable, "-m", "leadout", "chat", tiny_model(), "--max-model-len", "64"]
    command += ["--temperature", "0", "--max-tokens", "2", "--backend"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    found, expected = (
        subprocess.check_output([*command, *rest], input=b"a", env=environment)
        for rest in (["cuda", "--speculative-config", json.dumps(drafting)], ["reference"])
    )
    assert found == expected and found.strip()


@pytest.mark.emulated
def test_the_engines_test_and_stage_run_in_a_bare_checkout():
    absent = ["gguf", "llguidance", "fastapi", "pydantic", "annotated_types", "dflash"]
    absent += ["compressed_tensors", "scipy", "xxhash"]
    tests = "test_it_generates_the_references_tokens or test_the_engine_is_loaded"
    tests += " or doctors_report or still_a_report or readmes_command"  # which need pydantic
    arguments = ["-q", "-m", "emulated", "tests/backends/cuda", "-k", tests]
    script = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({absent}));"
        f"sys.modules['leadout.backends.cpu._native'] = None; pytest.main({arguments})"
    )
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert output.splitlines()[-1].startswith("2 passed, 4 skipped"), output


def test_stages_go_on_after_a_failure_and_keep_what_they_measured(tmp_path, monkeypatch, capsys):
    out = tmp_path / "results.jsonl"
    measuring = (
        "import benchmarks.gpu.command as gpu, pathlib;"
        f"gpu.Results(pathlib.Path({str(out)!r}), 'rounds')('a', ms=1.5)"
    )
    commands = {
        "tests": [sys.executable, "-c", "raise SystemExit(1)"],
        "memcheck": ["no-such-sanitizer"],
        "rounds": [sys.executable, "-c", f"{measuring}; raise SystemExit(1)"],
        "engine": [sys.executable, "-c", "pass"],
    }
    monkeypatch.setattr(benchmark, "command_for", lambda stage, options: (commands[stage], {}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(SystemExit, match="True"):
        run_benchmark(["gpu", *commands, "--out", str(out)])
    records = list(map(json.loads, out.read_text().splitlines()))
    assert [each.get("outcome", "")[:7] for each in records] == [
        *("FAILED", "not run", "", "FAILED", "passed")
    ]
    assert records[2] == {"version": 1, "stage": "rounds", "name": "a", "ms": 1.5}


def test_a_stage_that_runs_too_long_is_ended(monkeypatch):
    sleeping = [sys.executable, "-c", "import time; time.sleep(600)"]
    monkeypatch.setattr(benchmark, "command_for", lambda stage, options: (sleeping, {}))
    assert benchmark.run_stage("tests", None, 0.1).startswith("out of time")


def test_the_quick_stages_end_within_ten_minutes_though_each_takes_its_limit(tmp_path, monkeypatch):
    limits = {}
    monkeypatch.setattr(
        benchmark, "time", SimpleNamespace(perf_counter=lambda: sum(limits.values()))
    )
    monkeypatch.setattr(benchmark, "run_stage", lambda stage, _, s: str(limits.update({stage: s})))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(SystemExit):
        run_benchmark(["gpu", "--quick", "--out", str(tmp_path / "out")])
    assert list(limits) == ["rounds", "engine", "tests"] and sum(limits.values()) < 600


def test_a_stage_without_a_gpu_says_so(tmp_path):
    options = SimpleNamespace(words=["--mma-sync"], mma_sync=True, out=tmp_path / "out")
    command, _ = benchmark.command_for("rounds", options)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, cwd=benchmark.ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1 and "sees no NVIDIA GPU" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gpu"], "sees no NVIDIA GPU"),
        (["--gpu", "some/model"], "--gpu takes no model"),
        (["--gpu", "--probe"], "no other flag than --json"),
        ([], "MODEL is missing"),
        (["--no-gpu"], "MODEL is missing"),
    ],
)
def test_what_the_doctor_refuses(monkeypatch, capsys, words, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["doctor", *words]) == 2
    assert message in capsys.readouterr().err
