"""Files that release b5c76c8 wrote still open whole. `stored/README.md` says how it wrote them."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from leadout.checkpoints.locate import locate
from leadout.cli.main import main
from leadout.tools.convert.origin import describe_origin
from support import engines
from support.rig import BACKENDS, FP8, Rig, relative_error

RESULTS = ("spec.json", "speed.json", "loops.json")


@pytest.fixture
def leadout(capsys):
    def run(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def released(stored):
    return load_file(stored / "logits.safetensors")


def holds(whole, part):
    """Whether every value of `part` is in its place in `whole`, which may have more keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_benchmark_results_keep_every_figure(leadout, stored, monkeypatch):
    monkeypatch.chdir(stored / "bench")
    found = json.loads(leadout("bench", "compare", *RESULTS, "--json"))
    assert holds(found, json.loads((stored / "bench" / "compare.json").read_bytes()))


def test_the_comparison_shows_the_releases_tables(leadout, stored):
    shown = leadout("bench", "compare", *(stored / "bench" / n for n in RESULTS), "--markdown")
    lines = (stored / "bench" / "compare.md").read_text(encoding="utf-8").splitlines()
    assert [line for line in lines if line.startswith(("|", "-")) and line not in shown] == []


def test_a_replay_keeps_its_figures(leadout, stored):
    path = stored / "bench" / "agent.json"
    [found] = json.loads(leadout("bench", "compare", path, "--json"))["runs"]
    assert holds(found["rows"], json.loads(path.read_bytes())["rows"])
    shown = leadout("bench", "compare", path, "--markdown")
    assert "| 2 | 2 | 1,341 | 28.3% | 59.4 | 29,692 | 1,175 | 726 | 23.5 | 1.93 |" in shown


def test_a_submission_keeps_its_speed(leadout, stored):
    path = stored / "bench" / "speed.localmaxxing.json"
    speed = json.loads(path.read_bytes())["tokSOut"]
    assert f"| {speed:.1f} |" in leadout("bench", "compare", path, "--markdown")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "dtype"), [("target", torch.bfloat16), ("target_fp8_kv", FP8)])
@torch.inference_mode()
def test_the_quantised_checkpoint_gives_the_releases_logits(stored, released, backend, name, dtype):
    rig = Rig(stored / "nvfp4", backend, cache_dtype=dtype)
    logits = rig.logits(released["tokens"][:-1].tolist())[-4:]
    assert relative_error(logits, released[name]) < 0.02


def test_its_provenance_is_kept_for_whatever_is_made_from_it(stored):
    record = json.loads((stored / "nvfp4" / "leadout_provenance.json").read_bytes())
    assert describe_origin(locate(str(stored / "nvfp4")))["provenance"] == record


@torch.inference_mode()
def test_the_drafter_gives_the_releases_logits(stored, released):
    *prompt, anchor = released["tokens"].tolist()
    rig = Rig(stored / "nvfp4", drafter=stored / "drafter")
    rig.logits(prompt)
    assert relative_error(rig.draft(anchor, len(prompt), 3), released["drafter"]) < 0.01


def drafted_tokens(model, drafter):
    speculative = {"method": "dflash", "model": str(drafter), "adaptive": False}
    with closing(engines.start(model, speculative)) as engine:
        reply = engines.ask(engine, engines.request([5, 17], max_tokens=8, ignore_eos=True))
    return reply.finish.speculation.total("dflash").drafted


def test_the_drafter_is_served_with_its_target_and_no_warning(stored, caplog):
    assert drafted_tokens(stored / "nvfp4", stored / "drafter")
    assert "other weights" not in caplog.text


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [("model.embed_tokens.weight", "embedding is another"), ("model.norm.weight", "norms differ")],
)
def test_its_fingerprint_tells_another_target(stored, tmp_path, caplog, tensor, cause):
    other = shutil.copytree(stored / "nvfp4", tmp_path / "other")
    index = json.loads((other / "model.safetensors.index.json").read_bytes())
    shard = index["weight_map"][tensor]
    tensors = load_file(stored / "nvfp4" / shard)
    save_file(tensors | {tensor: tensors[tensor].flip(0)}, other / shard)
    assert drafted_tokens(other, stored / "drafter")
    assert "was trained for other weights" in caplog.text and cause in caplog.text
