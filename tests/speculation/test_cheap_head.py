"""Drafts from likely tokens and a request's own, against the `dflash` package's whole logits."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from leadout.checkpoints.locate import locate
from leadout.loader.draft_head import with_cheap_head
from leadout.loader.resolve import DrafterFiles
from leadout.models.describe import describe_drafter, describe_model
from leadout.speculation.drafters import cheap_head
from support import tiny
from support.engines import DraftRecorder, ask, request, start, submit
from support.rig import MLX

LIKELY = 256
RARE = list(range(LIKELY, tiny.VOCAB))
COMMON = [token % LIKELY for token in tiny.random_tokens(70)]
# Every rare token long ago; half of them; and so many new ones that it is another language.
PROMPTS = RARE + COMMON, RARE[::2] + COMMON, COMMON + RARE[:20]


def drafts_of(model, folder, prompts=PROMPTS, backend="cpu", **settings):
    config = {"model": str(folder), "adaptive": False, "quantization": "none"} | settings
    with closing(start(model, config, backend=backend)) as engine:
        recorder, params = DraftRecorder(engine), {"temperature": 0, "max_tokens": 6}
        with engine._changed:
            waits = [submit(engine, request(each, ignore_eos=True, **params)) for each in prompts]
        for wait in waits:
            wait()
    return recorder.drafts


@torch.no_grad()
def judge(drafts, drafter, model, may_draft):
    """Returns the drafted tokens."""
    target = tiny.judge(model)
    for tokens, draft in drafts.items():
        logits, allowed = drafter.logits(target, tokens[:-1], tokens[-1]), sorted(may_draft(tokens))
        assert set(draft.tokens) <= set(allowed)
        assert (logits[:, allowed].amax(1) - logits[range(7), draft.tokens]).max() < 0.02
    return {token for draft in drafts.values() for token in draft.tokens}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """Its drafters would often choose a rare token."""
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path_factory.mktemp("rare") / "model")
    tiny.edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][LIKELY:].mul_(2))
    return folder


@pytest.mark.parametrize("backend", ["reference", "cpu", *MLX])
def test_a_request_adds_its_tokens_or_takes_the_whole_head(model, tiny_drafters, backend):
    def may_draft(tokens):
        return range(tiny.VOCAB) if tokens[0] < LIKELY else {*range(LIKELY), *tokens}

    drafter = tiny_drafters["generic"]
    drafts = drafts_of(model, drafter.folder, backend=backend, draft_vocab_size=LIKELY)
    assert len(judge(drafts, drafter, model, may_draft) & set(RARE)) > 3


def test_the_selector_chooses_as_it_would_from_the_whole_head(model, tiny_drafters):
    folder = tiny_drafters["dflash2"].folder
    cheap = drafts_of(model, folder, PROMPTS[::2], draft_vocab_size=LIKELY)
    assert cheap == drafts_of(model, folder, PROMPTS[::2])


def test_only_the_latest_tokens_are_kept(model, tiny_drafters, monkeypatch):
    def may_draft(tokens):
        latest = dict.fromkeys(token for token in reversed(tokens) if token >= LIKELY)
        return {*range(LIKELY), *list(latest)[:5]}

    monkeypatch.setattr(cheap_head, "REQUEST_HEAD_ROWS", 5)
    drafter, prompt = tiny_drafters["generic"], [*RARE, RARE[-5], RARE[0], *COMMON]
    drafts = drafts_of(model, drafter.folder, [prompt], draft_vocab_size=LIKELY)
    assert judge(drafts, drafter, model, may_draft) & set(RARE)


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_drafters_own_head_is_extended_if_it_copies_the_targets(
    model, tiny_drafters, tmp_path, caplog, is_copy
):
    drafter, kept = tiny_drafters["generic"], torch.arange(8, LIKELY)
    head = load_file(model / "model.safetensors")["lm_head.weight"][kept] * (1 if is_copy else 2)
    shutil.copytree(drafter.folder, tmp_path, dirs_exist_ok=True)
    reduced = {"lm_head.weight": head, "d2t": kept - torch.arange(len(kept))}
    tiny.edit_tensors(tmp_path, lambda tensors: tensors.update(reduced))
    tiny.edit_config(tmp_path, draft_vocab_size=len(kept))
    drafts = drafts_of(model, tmp_path, PROMPTS[:1], draft_vocab_size=300)
    found = judge(drafts, drafter, model, lambda tokens: {*kept.tolist(), *tokens * is_copy})
    assert bool(found & set(RARE)) == is_copy
    assert "draft_vocab_size has no effect" in caplog.text


def test_another_request_leaves_no_token_behind(model, tiny_drafters):
    config = {"model": str(tiny_drafters["generic"].folder), "adaptive": False}
    with closing(start(model, config | {"draft_vocab_size": LIKELY})) as engine:
        recorder = DraftRecorder(engine)
        ask(engine, request(PROMPTS[0], temperature=0, max_tokens=3))
        recorder.drafts.clear()
        ask(engine, request(COMMON, temperature=0, max_tokens=3))
    assert all(t < LIKELY or t in seen for seen, d in recorder.drafts.items() for t in d.tokens)


def test_by_default_only_a_large_head_on_a_cpu_is_cut(tiny_drafters, tiny_model, tmp_path):
    from leadout.backends.cpu.description import describe

    small = describe_model(locate(str(tiny_model("llama"))))
    large = describe_model(locate(str(tiny.write_model(tmp_path, "llama", vocab_size=32768))))
    source, cpu = locate(str(tiny_drafters["generic"].folder)), describe(None)
    drafter = DrafterFiles(source, describe_drafter(source, small))
    assert with_cheap_head(drafter, large, None, cpu).layout.head.shape == (8192, 64)
    for target, asked, device in [
        (small, None, cpu),
        (large, 32768, cpu),
        (replace(large, layers=large.layers * 400), None, cpu),
        (large, None, replace(cpu, is_slow_to_multiply=False)),
    ]:
        assert with_cheap_head(drafter, target, asked, device) is drafter
