"""`leadout fit`, the steps, and a server that takes them."""

import json
import logging
import shlex
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.backends import select
from leadout.backends.device_memory import DeviceMemory
from leadout.cli.main import main
from leadout.config.engine import EngineOptions
from leadout.errors import OptionError
from leadout.loader import fitting
from leadout.loader.refusal import refusal
from leadout.loader.resolve import resolve
from leadout.models.precision import Conversion
from support import tiny
from support.engines import ask, request, start
from support.plans import machine

ORDER = [
    "smaller_chunk",
    "int8_kv",
    "experts_8bit",
    "dense_8bit",
    "no_drafter",
    "experts_nvfp4",
    "shorter_context",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model, tiny_drafters):
    """A model that names its own drafter."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("fit") / "model")
    named = {"model": str(tiny_drafters["laguna"].folder)}
    tiny.edit_config(folder, "generation_config.json", speculative_config=named)
    return folder


@pytest.fixture(scope="module")
def fitted(folder):
    options = EngineOptions(model=str(folder), gpu_memory_utilization=1)
    files = resolve(options)

    def plan(usable_bytes, **flags):
        return fitting.fit(replace(options, **flags), files, machine(files, leaving(usable_bytes)))

    return plan


@pytest.fixture(scope="module")
def least(fitted):
    return total(fitted(1))


def leaving(usable_bytes):
    return DeviceMemory(usable_bytes, 2**40)


def total(plan):
    return sum(plan.parts.values())


@pytest.fixture
def fit(folder, capsys):
    def run(*words):
        status = main(["fit", str(folder), "--json", *map(str, words)])
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["fits"] else 1)
        return report

    return run


@settings(max_examples=60)
@given(
    spare=st.integers(-200_000, 5_000_000),
    flags=st.fixed_dictionaries(
        {},
        optional={
            "max_model_len": st.sampled_from([100, 2000, 4096]),
            "max_num_batched_tokens": st.sampled_from([64, 512]),
            "kv_cache_dtype": st.sampled_from(["bfloat16", "fp8"]),
            "quantization": st.sampled_from(["8bit", "nvfp4"]),
            "dense_precision": st.sampled_from(["checkpoint", "8bit"]),
            "kv_cache_memory_bytes": st.sampled_from([500_000, 2_000_000]),
            "fit": st.just("strict"),
        },
    ),
)
def test_any_plan_keeps_the_flags_and_the_ceiling(fitted, least, spare, flags):
    usable = least + spare
    asked, made = fitted(usable, **flags | {"fit": "strict"}), fitted(usable, **flags)
    names = [step.name for step in made.steps]
    assert {name: getattr(made.options, name) for name in flags} == flags
    assert names == sorted(names, key=ORDER.index)
    if "fit" in flags or (asked.fits and "max_model_len" in flags):
        assert not names
    if made.fits:
        assert total(made) <= usable
        assert made.peak_bytes <= usable
        assert made.longest_context >= made.max_model_len
        assert fitted(usable + 100_000, **flags).fits
    else:
        assert not asked.fits
        assert "tokens needs" in refusal(made)


def test_each_step_comes_only_when_those_before_it_do_not_suffice(fitted):
    usable, last_steps = 2**40, []
    while (made := fitted(usable, max_model_len=4096)).fits:
        last_steps.append(made.steps[-1].name if made.steps else None)
        # One byte less than the least that these steps need.
        usable -= made.cache_budget - made.demand.least_bytes + 1
    assert list(dict.fromkeys(last_steps)) == [None, *ORDER[:-1]]


def test_a_small_cache_costs_the_weights_no_bits(fitted):
    made = fitted(2**34, kv_cache_memory_bytes=900_000)
    assert made.fits and made.max_model_len < 4096 and made.conversion == Conversion()


def test_a_server_takes_the_steps_and_their_flags_give_the_same(
    folder, fitted, monkeypatch, caplog
):
    options = {"max_model_len": 4096, "kv_cache_memory_bytes": None, "gpu_memory_utilization": 1}
    least = total(fitted(1, **options))
    monkeypatch.setattr(select, "device_memory", lambda *_: leaving(least))
    caplog.set_level(logging.INFO)
    wanted = request(tiny.random_tokens(300), max_tokens=8, temperature=0, logprobs=1)
    with closing(start(folder, {}, **options)) as engine:
        assert (engine.info.drafters, engine.info.kv_cache_dtype) == (["ngram"], "int8")
        reply = ask(engine, wanted)
    for flag in ("--kv-cache-dtype int8", "--quantization nvfp4", '"method": "ngram"'):
        assert any(flag in r.message and r.levelname == "WARNING" for r in caplog.records)
    assert "The cache holds 1 conversation(s) of that length" in caplog.text
    with pytest.raises(OptionError, match="which --fit auto would choose"):
        start(folder, {}, fit="strict", **options)
    with pytest.raises(OptionError, match="without the drafter"):
        start(folder, {"method": "dflash"}, **options)

    monkeypatch.undo()
    with closing(start(folder, kv_cache_dtype="int8", quantization="nvfp4")) as engine:
        assert ask(engine, wanted).visible == reply.visible


def test_the_printed_flags_pin_the_plan(fit):
    words = ["--kv-cache-memory-bytes", 900_000, "--memory", "1GiB"]
    report = fit(*words)
    assert report["steps"][-1]["name"] == "shorter_context"
    flags = [word for step in report["steps"] for word in shlex.split(step["flag"])]
    assert fit(*words, *flags, "--fit", "strict") == report | {"steps": []}
    assert sum(report["parts"].values()) == report["total_bytes"]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("96GiB", 96 << 30),
        ("96GB", 96e9),
        ("96G", 96 << 30),
        ("1.5 tib", 3 << 39),
        ("2000000", 2e6),
    ],
)
def test_sizes_tell_gb_from_gib(fit, text, size):
    assert fit("--memory", text)["memory"]["total_bytes"] == size


@pytest.mark.parametrize("text", ["96", "-1GB", "lots", "1e9", "96,5GB", "0GiB"])
def test_a_size_needs_a_unit(folder, capsys, text):
    assert main(["fit", str(folder), f"--memory={text}"]) == 2
    assert "such as 96GiB" in capsys.readouterr().err


def test_the_bandwidth_is_measured_only_for_this_machine(fit, folder, capsys):
    assert fit("--backend=cpu")["bandwidth"] > 0
    assert fit("--memory=96GB")["bandwidth"] is None
    assert main(["fit", str(folder), "--bandwidth=273"]) == 2
    assert "such as 273GB/s" in capsys.readouterr().err


def test_ranks_that_serve_would_refuse_are_refused(folder, capsys):
    assert main(["fit", str(folder), "-tp", "3"]) == 2
    assert "must divide the 2 KV head" in capsys.readouterr().err


def test_a_head_that_the_cpu_cannot_take_is_refused_by_the_plan(tmp_path, capsys):
    model = tiny.write_model(tmp_path, "llama", head_dim=48)
    assert main(["fit", str(model), "--backend", "cpu"]) == 2
    assert "this model's is 48; use --backend reference" in capsys.readouterr().err
    assert main(["fit", str(model), "--backend", "reference"]) == 0


def test_a_serve_command_can_be_pasted_and_the_table_says_why_not(folder, capsys):
    words = ["--port", "80", "--tool-call-parser", "poolside_v1", "--trust-remote-code"]
    assert main(["fit", str(folder), *words, "--memory", "100MB"]) == 1
    printed = capsys.readouterr().out
    assert "routed experts" in printed and "It does not fit" in printed


def test_what_is_available_counts_less_a_reserve_for_the_host():
    gib = 2**30
    assert DeviceMemory(128 * gib, 112 * gib, "unified").usable_bytes(0.9) == 108 * gib
    assert DeviceMemory(128 * gib, 112 * gib, "gpu").usable_bytes(0.9) == 112 * gib
    assert DeviceMemory(128 * gib, 112 * gib).usable_bytes(0.5) == 64 * gib
    assert DeviceMemory(128 * gib, gib).usable_bytes(0.9) == 0
