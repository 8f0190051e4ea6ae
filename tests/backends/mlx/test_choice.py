"""Which back end a Mac gets, its plan and its self-check. MLX's CPU device stands in for Metal."""

import json
import logging
import re
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

pytest.importorskip("mlx.core")

import mlx.core as mx
import torch

from leadout.backends import select
from leadout.backends.mlx import device, ops, picking, weights
from leadout.backends.mlx.trials import checked_backend
from leadout.cli.main import main
from leadout.errors import OptionError
from leadout.tools.doctor.card import workload
from leadout.tools.doctor.card.random_laguna import RandomLaguna
from support import engines, laguna_files, tiny

_SIZES = {"hidden": 128, "expert_inner": 128, "head_dim": 32, "kv_heads": 1, "window": 40}
SMALL = replace(workload.Workload().shape, full_heads=2, window_heads=4, experts=12, **_SIZES)


@pytest.fixture
def mac(monkeypatch):
    """What Metal would report, which a test may change."""
    info = {"device_name": "Apple M9", "max_recommended_working_set_size": 8 * 2**30, "wired": []}
    for module in (device, select):
        monkeypatch.setattr(module, "has_metal", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: info)
    monkeypatch.setattr(mx, "set_wired_limit", info["wired"].append)
    return info


@pytest.fixture
def start(caplog):
    """Returns the back end's name, once it has answered."""

    def run(model, **options):
        with (
            caplog.at_level(logging.INFO),
            closing(engines.start(model, threads=None, **options)) as engine,
        ):
            assert engines.ask(engine, engines.request([5, 6], max_tokens=2, min_tokens=2)).ids
            return engine._runner.backend.description.split()[0]

    return run


def test_a_mac_takes_mlx_and_wires_its_working_set(mac, start, tiny_model):
    assert start(tiny_model()) == "mlx" and set(mac["wired"]) == {8 * 2**30}


def test_rounding_that_depends_on_the_rows_is_said_once(start, tiny_model, monkeypatch, caplog):
    def add(hidden, rows, factor):
        return hidden + rows * factor * (1 + 1e-4 * (len(rows) == 1))

    monkeypatch.setattr(ops, "add_scaled", add)
    assert start(tiny_model(), backend="mlx") == "mlx"
    assert caplog.text.count("a seed's output may vary with speculation") == 1


def test_a_format_that_mlx_lacks_takes_the_cpu_and_says_why(mac, start, tmp_path, caplog):
    def to_fp8(tensors):
        name = "model.layers.0.mlp.up_proj.weight"
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.ones(1)

    tiny.edit_tensors(tiny.write_model(tmp_path, "llama"), to_fp8)
    assert start(tmp_path) == "cpu" and "MLX has no packed form of FP8 weights" in caplog.text
    with pytest.raises(OptionError, match="no packed form of FP8 weights; use --backend cpu"):
        start(tmp_path, backend="mlx")


def test_a_model_beyond_the_working_set_takes_the_cpu_and_names_the_sysctl(
    mac, start, tiny_model, caplog
):
    mac["max_recommended_working_set_size"] = 2**30
    remedy = r"It fits after `sudo sysctl iogpu.wired_limit_mb=\d+`"
    assert start(tiny_model()) == "cpu" and re.search(remedy, caplog.text)
    with pytest.raises(OptionError, match=remedy):
        start(tiny_model(), backend="mlx")


def test_what_mlx_cannot_do_is_refused(start, tiny_model):
    with pytest.raises(OptionError, match="no tensor parallelism"):
        start(tiny_model(), backend="mlx", tensor_parallel_size=2)
    with pytest.raises(OptionError, match="no 4-bit activations"):
        start(tiny_model(), backend="mlx", activation_precision="nvfp4")


def lacks_a_kernel(*_, **__):
    raise RuntimeError("[metal::Device] Unable to load kernel")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "message"),
    [
        (ops, "rotate", lambda heads, *_: heads, "attention differs"),
        (ops, "swiglu", lambda gates, *_: gates, "MLP differs"),
        (picking, "_masked", lambda logits, _: logits, "sampling gives"),
        (weights, "widen", lacks_a_kernel, "Unable to load kernel"),
        (ops, "joined", lambda parts, axis: mx.concatenate(parts[::-1], axis), "attention"),
    ],
)
def test_a_failed_self_check_falls_back_to_the_cpu(
    start, tiny_model, monkeypatch, caplog, owner, name, fault, message
):
    monkeypatch.setattr(owner, name, fault)
    assert start(tiny_model(), backend="mlx", quantization="nvfp4", kv_cache_dtype="int8") == "cpu"
    assert re.search(
        f"Falling back to the CPU, since the self-check failed.*{message}", caplog.text
    )


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn])
def test_sound_kernels_pass_the_self_check_in_bf16(cache_dtype):
    shape = replace(SMALL, vocabulary=64, cache_dtype=cache_dtype)
    model = RandomLaguna(checked_backend(mx.bfloat16), shape, 64, 8)
    assert mx.isfinite(model.round(0, [3, 4], 2)).all()


def test_laguna_is_planned_within_a_macs_working_set(tmp_path, capsys):
    model = str(laguna_files.write_sparse_target(tmp_path / "laguna", "07614121"))

    def plan(size):
        flags = ["--backend=mlx", f"--memory={size}", "--speculative-config", '{"method": "none"}']
        main(["fit", model, *flags, "--json"])
        return json.loads(capsys.readouterr().out)

    roomy = plan("128GiB")
    assert roomy["fits"] and roomy["peak_bytes"] <= roomy["memory"]["usable_bytes"] == 96 * 2**30
    assert (roomy["kv_cache_dtype"], roomy["max_model_len"]) == ("bfloat16", 262144)
    tight = plan("96GiB")
    assert [step["name"] for step in tight["steps"]][-2:] == ["int8_kv", "shorter_context"]
    assert tight["fits"] and tight["max_model_len"] >= tight["longest_context"] // 2
    assert "sudo sysctl iogpu.wired_limit_mb=" in plan("84GiB")["refusal"]


def test_the_doctor_reports_on_a_mac(mac, monkeypatch, capsys):
    small = {"prefill_rows": 70, "long_context": 300, "matrix_side": 64, "samples": 1}
    monkeypatch.setattr(workload, "Workload", partial(workload.Workload, shape=SMALL, **small))
    assert main(["doctor", "--gpu"]) == 0
    text = capsys.readouterr().out
    assert re.match(r"GPU: Apple M9, \d+ GiB of unified memory\nMetal's working set: 8 GiB", text)
    assert "8 row(s) at 300" in text and text.endswith("The self-check passed.\n")
    monkeypatch.setattr(ops, "softplus_gated", lambda heads, _: heads)
    assert main(["doctor", "--gpu"]) == 1
    assert "FAULT: the self-check failed" in capsys.readouterr().out
