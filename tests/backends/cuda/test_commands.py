"""`leadout doctor --gpu` and the stages of the gpu benchmark, at a size that can be emulated."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest

pytest.importorskip("triton")

from benchmarks.gpu import stages
from leadout.backends.cuda import weights
from leadout.tools.doctor.card import workload
from leadout.tools.doctor.card.random_laguna import RandomLaguna
from support.gpu_bare import is_installed


@pytest.fixture
def doctor(monkeypatch, tiny_shape, capsys):
    if not is_installed("pydantic"):
        pytest.skip("the command line needs pydantic")
    from leadout.cli.main import main

    shape = replace(tiny_shape, dense_layers=0, draft_layers=0)
    sizes = {"prefill_rows": 130, "long_context": 300, "matrix_side": 64, "samples": 1, "burst": 1}
    monkeypatch.setattr(workload, "Workload", partial(workload.Workload, shape=shape, **sizes))
    return lambda *flags: (main(["doctor", "--gpu", *flags]), capsys.readouterr().out)


def test_the_doctors_report(doctor, fp4_cores):
    status, text = doctor()
    assert status == 0 and text.endswith("The self-check passed.\n")
    assert re.match(r"GPU: .* \(sm_\d+\), \d+ GiB of .*\nSoftware: leadout .*, triton 3", text)
    steps = re.findall(r"^(\S.*?) +[\d.]+ +[\d.]+ +\d+%$", text, re.M)
    assert steps[:2] == ["prefill of 130", "1 row(s) at 130"]
    assert steps[-2:] == ["8 row(s) at 300", "prefill of 130, W4A4"]


def test_a_failed_self_check_is_still_a_report(doctor, monkeypatch):
    tiles = weights._tiles
    monkeypatch.setattr(weights, "_tiles", lambda *arguments: tiles(*arguments).flip(3))
    status, text = doctor()
    assert status == 1 and re.search(r"^GPU: (?s:.*)FAULT: the self-check failed", text)
    report = json.loads(doctor("--json")[1])
    assert (report["version"], report["ok"], report["timings"]) == (1, False, [])


@pytest.fixture
def run_stage(tiny_shape, checkpoints):
    class TinySetup(stages.Setup):
        def write_checkpoints(self, folder):
            return checkpoints

    sizes = {"prompt": 40, "depth": 300, "matrix_side": 64, "rotated_bytes": 1, "reply_tokens": 3}
    sizes["cache_bytes"] = 2**25  # other tests share the card
    setup, results = TinySetup(shape=tiny_shape, samples=1, enforce_eager=True, **sizes), {}

    def run(stage):
        stages.STAGES[stage](setup, lambda name, **figures: results.update({name: figures}))
        return results

    return run


def test_each_kernel_is_timed_beside_pytorchs(run_stage):
    results = run_stage("kernels")
    timed = [name for name, figures in results.items() if figures.get("pytorch_us", 0) > 0]
    assert len(timed) == len(results) - 1 == 33
    assert {name.split(",")[0] for name in timed} >= {"head", "experts' gate and up", "attention"}


@pytest.mark.parametrize("stage", ["rounds", "bf16-experts"])
def test_rounds_are_checked_and_timed(run_stage, stage):
    results = run_stage(stage)
    assert results["logit error in a prefill"]["median"] < 0.03
    assert results["2 layers, 8 row(s) at 300"]["floor_ms"] > 0
    assert sum("share_of_peak" in figures for figures in results.values()) == 10


@pytest.mark.parametrize(("rows", "message"), [(40, "a prefill differ"), (1, "are not those")])
def test_a_logit_error_fails_the_stage(run_stage, monkeypatch, rows, message):
    sound = RandomLaguna.round

    def damaged(model, position, tokens, outputs):
        logits = sound(model, position, tokens, outputs)
        if model.backend.is_asynchronous and len(tokens) == rows:
            logits[0] *= -1
        return logits

    monkeypatch.setattr(RandomLaguna, "round", damaged)
    with pytest.raises(stages.WrongResultError, match=message):
        run_stage("rounds")


def test_the_engine_is_loaded_from_files_checked_and_timed(run_stage):
    results = run_stage("engine")
    assert results["start, plain"]["best_gb_a_second"] > 0
    memory = results["memory, 7 drafts"]
    assert 0 < memory["workspaces_gb"] < memory["planned_workspaces_gb"]
    assert results["7 drafts, top-p and penalties"]["round_ms"] > 0
    assert results["error of the 20 highest log-probabilities"]["median"] < 0.05
