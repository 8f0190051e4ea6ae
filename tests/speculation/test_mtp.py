"""A checkpoint's own head, against one composed from transformers' layers."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from leadout.backends.batch import Segment
from leadout.backends.interface import Pick, Span
from leadout.config.engine import EngineOptions
from leadout.errors import OptionError
from leadout.loader.resolve import resolve
from support import language, mtp, tiny
from support.engines import Text, ask, request, start, submit
from support.recurrent import recorded_draft_logits
from support.rig import MLX, worst_error

FIXED = {"method": "mtp", "adaptive": False, "num_speculative_tokens": 3, "quantization": "none"}
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("backend", ["reference", "cpu", *MLX])
def test_the_logits_of_a_chain_match_cold_and_from_the_cache(tmp_path, backend):
    head = mtp.random_head(num_experts_per_tok=8)
    options = {"backend": backend, "max_num_batched_tokens": 40}
    # The second prompt parts from the first with the very token after a page.
    prompts = [first := tiny.random_tokens(100), [*first[:64], 5, 6], first]
    with closing(start(head.save(tmp_path), FIXED, **options)) as engine:
        for prompt, cached in zip(prompts, (0, 32, 96), strict=True):
            asked = replace(request(prompt, max_tokens=12, **GREEDY), branch_points=[33, 65])
            reply, drafts = recorded_draft_logits(engine, asked)
            assert reply.finish.cached_tokens == cached and len(drafts) > 5
            for tokens, logits in drafts:
                assert worst_error(logits[:1], head.chain(tokens, 1)) < 0.02
            chains = [worst_error(logits, head.chain(tokens, 3)) for tokens, logits in drafts]
            assert torch.tensor(chains).median() < 0.02  # a near tie may part two chains


def test_a_trained_head_is_accepted_as_often_as_its_judge(trained_mtp):
    folder, head = trained_mtp
    with closing(start(folder, FIXED, backend="cpu")) as engine:
        accepted, expected, drafted = [0, 0], 0, 0
        for seed in range(4):
            asked = request(language.sentence(seed, 100), max_tokens=50, **GREEDY)
            cold, warm = ask(engine, asked), ask(engine, asked)
            assert (cold.finish.cached_tokens, warm.finish.cached_tokens) == (0, 96)
            for index, reply in enumerate((cold, warm)):
                accepted[index] += reply.finish.speculation.total("mtp").accepted
            drafted += cold.finish.speculation.total("mtp").drafted
            text, place = [*asked.prompt, *cold.ids], len(asked.prompt) + 1
            while place < len(text) - 1:
                guesses = head.chain(text[:place], 3).argmax(1).tolist()
                right = [a == b for a, b in zip(guesses, text[place:-1], strict=False)]
                expected += (held := [*right, False].index(False))
                place += held + 1
    assert accepted[0] == accepted[1] == pytest.approx(expected, abs=2)
    assert 0.15 < expected / drafted < 0.95


def test_it_drafts_by_default_and_changes_no_reply(trained_mtp):
    asked = [
        request(language.sentence(seed, 5 + 31 * seed), seed=seed, max_tokens=60, logprobs=1)
        for seed in range(5)
    ]
    with closing(start(trained_mtp[0])) as plain:
        expected = [ask(plain, each).visible for each in asked]
    for settings in ({}, FIXED, FIXED | {"draft_vocab_size": 256, "num_speculative_tokens": 15}):
        with closing(start(trained_mtp[0], settings, max_num_batched_tokens=48)) as engine:
            assert engine.info.drafters[0] == "mtp"
            replies = [wait() for wait in [submit(engine, each) for each in asked]]
        assert [reply.visible for reply in replies] == expected
        assert not settings or sum(r.finish.speculation.total("mtp").accepted for r in replies) > 30


def test_its_experts_stay_in_memory_beside_offloaded_ones(trained_mtp, expert_copies):
    asked = request(language.sentence(0, 40), max_tokens=30, **GREEDY)
    replies = []
    for options in ({}, {"expert_memory_bytes": 500_000}):
        with closing(start(trained_mtp[0], FIXED, backend="cpu", **options)) as engine:
            assert (engine.info.slow_tier == "disk") == bool(options)
            replies.append(ask(engine, asked))
    assert replies[0].tokens == replies[1].tokens


def test_a_missing_head_is_refused_only_if_it_is_asked_for(tiny_model, tmp_path, caplog):
    with pytest.raises(OptionError, match="has no MTP head"):
        start(tiny_model(mtp.FAMILY), FIXED)
    tiny.edit_tensors(mtp.random_head().save(tmp_path), lambda found: found.pop("mtp.norm.weight"))
    with pytest.raises(OptionError, match="takes no other model"):
        start(tmp_path, FIXED | {"model": "some/head"})
    assert resolve(EngineOptions(model=str(tmp_path))).drafter is None
    assert "MTP head cannot be used" in caplog.text and "mtp.norm.weight" in caplog.text


def test_a_stream_that_resumed_elsewhere_gets_no_draft_from_its_old_row(trained_mtp):
    with closing(start(trained_mtp[0], FIXED, backend="cpu")) as engine:
        runner, text = engine._runner, Text(language.sentence(0, 21))
        text.slot, text.sampler = 0, SimpleNamespace(draft_pick=lambda row, ahead: Pick(row))
        runner.forward([Segment(0, 0, text.tokens[:20], 1)])
        for rows, depth in ((12, 0), (20, 2)):
            runner.drafter.settle([(text, Span(0, rows, 0, 0))])
            assert len(runner.drafter.propose([text], 2)[0].tokens) == depth
