"""A DFlash2 drafter with a cheap head, through the real loader, self-check, graphs and engine."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("dflash")

from leadout.engine.pacing import Pacer
from support import engines, judges, tiny

LIKELY = 256
PROMPT = tiny.random_tokens(judges.DRAFT_WINDOW + 6)


@pytest.fixture(scope="module")
def engine(gpu, tiny_model, tiny_drafters):
    folder = tiny_drafters["dflash2"].folder
    drafting = {"model": str(folder), "adaptive": False, "quantization": "none"}
    drafting["draft_vocab_size"] = LIKELY
    options = {"backend": "cuda", "max_model_len": 128, "threads": None}
    with closing(engines.start(tiny_model("qwen3"), drafting, **options)) as started:
        started.recorder = engines.DraftRecorder(started)
        yield started


@pytest.fixture(scope="module")
def target(tiny_model):
    return tiny.judge(tiny_model("qwen3"))


def test_each_drafted_token_is_the_packages_or_ties_with_it(engine, tiny_drafters, target):
    """In BF16 a near tie may go the other way, so each step is judged after our own token."""
    drafter, requests = tiny_drafters["dflash2"], (PROMPT, PROMPT[-5:], PROMPT[:9])
    asked = [engines.request(each, temperature=0, max_tokens=4) for each in requests]
    for wait in [engines.submit(engine, each) for each in asked]:
        wait()
    selector = drafter.model.candidate_selector
    assert len(engine.recorder.drafts) >= 6
    for tokens, draft in engine.recorder.drafts.items():
        with torch.no_grad():
            rows = drafter.final_rows(target, tokens[:-1], tokens[-1], judges.BLOCK - 1)
            before = selector.predecessor_codebook(torch.tensor([tokens[-1], *draft.tokens[:-1]]))
            links = before * selector.hidden_projection(rows) @ selector.successor_codebook.weight.T
            logits = target.lm_head(rows)
        logits[:, sorted(set(range(LIKELY, tiny.VOCAB)) - set(tokens))] = -torch.inf
        last = logits.topk(selector.top_k).values[:, -1:]
        best = (logits + links).masked_fill(logits < last + 0.1, -torch.inf).amax(1)
        chosen = range(len(rows)), draft.tokens
        assert (logits[chosen] > last[:, 0] - 0.1).all()
        assert ((logits + links)[chosen] > best - 0.1).all()


def test_a_seed_gives_the_plain_reply_with_two_waits_and_no_compiling(engine, gpu, monkeypatch):
    asked = engines.request(PROMPT, temperature=0.8, top_p=0.9, seed=1, max_tokens=5)
    plain, waits, observe = engines.ask(engine, replace(asked, speculate=False)), [], Pacer.observe
    if gpu:
        loaded = set(gpu.kernels)

        def observing(*arguments):
            waits.append(len(gpu.stream.waits))
            observe(*arguments)

        monkeypatch.setattr(Pacer, "observe", observing)
    reply = engines.ask(engine, asked)
    assert reply.visible == plain.visible and reply.finish.speculation.total("dflash").drafted
    if gpu:
        assert max(torch.tensor(waits).diff().tolist()) == 2 and set(gpu.kernels) == loaded
