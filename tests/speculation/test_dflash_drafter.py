"""DFlash inside the engine."""

from contextlib import closing

import pytest
import torch

from support import tiny
from support.engines import ask, request, start, submit

PROMPT = tiny.random_tokens(60)


@pytest.mark.parametrize("name", ["laguna", "generic"])
@pytest.mark.parametrize("depth", [3, 7])
@torch.no_grad()
def test_the_engine_verifies_the_references_drafts(
    tiny_model, tiny_drafters, name, depth, monkeypatch
):
    drafter, model = tiny_drafters[name], tiny_model("qwen3")
    config = {"model": str(drafter.folder), "adaptive": False, "quantization": "none"}
    config["num_speculative_tokens"] = depth
    with closing(start(model, config, max_num_batched_tokens=7)) as engine:
        policy, seen = engine._runner.policy, []
        plan = policy.plan

        def record(streams, limits, spare_rows):
            drafts = plan(streams, limits, spare_rows)
            seen.append([(list(s.tokens), d) for s, d in zip(streams, drafts, strict=True) if d])
            return drafts

        monkeypatch.setattr(policy, "plan", record)
        params = {"temperature": 0, "max_tokens": 30, "ignore_eos": True}
        with engine._changed:  # or the first could end before the second has arrived
            waits = [submit(engine, request(each, **params)) for each in (PROMPT, PROMPT[40:])]
        for wait in waits:
            wait()
    assert any(len(drafts) == 2 for drafts in seen[:12])
    target = tiny.judge(model)
    for tokens, draft in (each for drafts in seen[:12] for each in drafts):
        logits = drafter.logits(target, tokens[:-1], tokens[-1])[:depth]
        assert (logits.max(-1).values - logits[range(depth), draft.tokens]).max() < 0.02


def test_sharing_the_noise_makes_drafts_hold_where_chance_would_not(tiny_model, tiny_drafters):
    """At this temperature both models are nearly uniform over 288 tokens."""
    config = {"model": str(tiny_drafters["laguna"].folder), "adaptive": False}
    with closing(start(tiny_model(), config)) as engine:
        reply = ask(
            engine, request(PROMPT, temperature=100, seed=0, max_tokens=200, ignore_eos=True)
        )
    counts = reply.finish.speculation.total("dflash")
    assert counts.accepted > 0.8 * counts.drafted
    assert counts.accepted == sum(token.origin == "dflash" for token in reply.tokens)


@pytest.mark.parametrize("min_confidence", [0.0, 0.75])
def test_a_drafter_for_other_weights_is_named_once(
    tiny_model, tiny_drafters, caplog, min_confidence
):
    config = {"model": str(tiny_drafters["laguna"].folder), "min_confidence": min_confidence}
    with closing(start(tiny_model(), config)) as engine:
        ask(engine, request(PROMPT, temperature=0, max_tokens=300, ignore_eos=True))
    assert sum("trained for other weights" in message for message in caplog.messages) == 1
