"""DFlash2 inside the engine, judged by the `dflash` package."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from leadout.backends.interface import Pick, Ranking
from leadout.backends.reference.sampling import pick_token
from leadout.cli.main import main
from leadout.speculation.drafters.selector import walk
from support import ggufs, judges, tiny
from support.engines import DraftRecorder, ask, request, start, submit
from support.rig import MLX

PROMPT = tiny.random_tokens(70)
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture
def drafter(tiny_drafters):
    return tiny_drafters["dflash2"]


def exact(folder):
    return {"model": str(folder), "adaptive": False, "quantization": "none"}


def drafts_of(model, folder, **options):
    """Two requests share each pass, one within the drafter's window and one past it."""
    with closing(start(model, exact(folder), **options)) as engine:
        recorder = DraftRecorder(engine)
        with engine._changed:
            waits = [submit(engine, request(each, **GREEDY)) for each in (PROMPT, PROMPT[60:])]
        for wait in waits:
            wait()
    return recorder.drafts


@pytest.mark.parametrize("backend", ["reference", "cpu", *MLX])
@torch.no_grad()
def test_the_paths_are_the_packages(tiny_model, drafter, backend):
    target, drafts = (
        tiny.judge(tiny_model("qwen3")),
        drafts_of(tiny_model("qwen3"), drafter.folder, backend=backend),
    )
    overruled = 0
    for tokens, draft in drafts.items():
        assert draft.tokens == drafter.path(target, tokens[:-1], tokens[-1])
        likeliest = drafter.logits(target, tokens[:-1], tokens[-1]).argmax(1)
        overruled += int((likeliest != torch.tensor(draft.tokens)).sum())
    assert len(drafts) > 10 and overruled > len(drafts)


def test_published_names_and_gguf_give_the_same_drafts(tiny_model, drafter, tmp_path, caplog):
    def publish(tensors):
        for name in [name for name in tensors if "codebook" in name]:
            tensors[name.removesuffix(".weight")] = tensors.pop(name)
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})

    folder, file = shutil.copytree(drafter.folder, tmp_path / "folder"), tmp_path / "d.gguf"
    tiny.edit_tensors(folder, publish)
    assert main(["gguf", "export", str(folder), str(file)]) == 0
    assert drafts_of(tiny_model(), file) == drafts_of(tiny_model(), folder)

    keys, tensors = ggufs.read(file)
    assert {key: keys[f"dflash.{key}"][0] for key in judges.DFLASH2} == judges.DFLASH2
    shapes = {name: array.shape for name, array, _ in tensors}
    assert shapes["blk.1.attn_conv_base"] == shapes["blk.0.ffn_conv_base"] == (2, 3, 64)
    names = "selector_hidden", "selector_predecessor", "selector_successor", "blk.0.ffn_conv_proj"
    assert all(f"{name}.weight" in shapes for name in names)

    broken = ggufs.rewrite(file, tmp_path / "broken.gguf", {"dflash.selector_top_k": None})
    assert main(["doctor", str(tiny_model()), "--drafter", str(broken)]) != 0
    mended = Path(tmp_path / "mended.gguf")
    assert main(["gguf", "repair", str(broken), str(mended), "--config", str(folder)]) == 0
    assert ggufs.read(mended)[0] == keys


def test_drafts_are_the_same_cold_and_from_the_cache(tiny_model, drafter):
    asked = request(PROMPT, temperature=0.8, seed=3, max_tokens=12, ignore_eos=True)
    with closing(start(tiny_model(), {"model": str(drafter.folder), "adaptive": False})) as engine:
        recorder = DraftRecorder(engine)
        cold, drafts = ask(engine, asked), dict(recorder.drafts)
        recorder.drafts.clear()
        warm = ask(engine, asked)
    assert (cold.finish.cached_tokens, warm.finish.cached_tokens) == (0, 64)
    assert recorder.drafts == drafts != {} and warm.visible == cold.visible


def test_drafts_hold_by_the_shared_noise_and_change_no_output(tiny_model, drafter, tmp_path):
    """At this temperature both models are nearly uniform, and most tokens are candidates."""
    shutil.copytree(drafter.folder, tmp_path, dirs_exist_ok=True)
    tiny.edit_config(tmp_path, dflash_config=drafter.own_settings | {"selector_top_k": 256})
    asked = request(PROMPT, temperature=100, seed=0, max_tokens=100, ignore_eos=True)
    with closing(start(tiny_model(), {"model": str(tmp_path), "adaptive": False})) as engine:
        reply, plain = ask(engine, asked), ask(engine, replace(asked, speculate=False))
    counts = reply.finish.speculation.total("dflash")
    assert counts.accepted > 0.4 * counts.drafted and reply.visible == plain.visible


def test_a_drafter_for_other_weights_is_named(tiny_model, drafter, caplog):
    with closing(start(tiny_model(), {"model": str(drafter.folder)})) as engine:
        ask(engine, request(PROMPT, temperature=0, max_tokens=100, ignore_eos=True))
    assert "trained for other weights" in caplog.text


@pytest.mark.parametrize("options", [(0.0,), (1.0,), (0.7, 3), (1.5, 0, 0.6), (1.0, 9, 0.9, 0.2)])
def test_a_walk_over_every_token_picks_as_the_target_would(options):
    logits = 2 * torch.randn(40, 12, generator=torch.Generator().manual_seed(0))
    tokens = torch.arange(12, dtype=torch.int32) * 1000
    picks = [Pick(row, *options)._replace(noise_key=2**64 - 1 - 7**20 * row) for row in range(40)]
    ranking = Ranking(np.tile(tokens, (40, 1)), logits.numpy(), logits.logsumexp(1).numpy())
    expected = [pick_token(logits[pick.row], pick, tokens)[0] for pick in picks]
    assert [each.token for each in walk(ranking, 0, picks, None)] == expected
    ranking.logits[5, 2] = np.nan
    assert [each.token for each in walk(ranking, 0, picks, None)] == expected[:5]
