"""Models with delta nets, against transformers and from round to round."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from leadout.backends.batch import Segment
from support import engines, mtp, tiny
from support.recurrent import recorded_draft_logits, worst_difference_between_rounds
from support.rig import Rig, worst_error

LONG = tiny.random_tokens(2050)


def test_every_row_of_a_long_text_matches_transformers(unrouted_model):
    folder = unrouted_model("qwen3_5_moe_text")
    with torch.no_grad():
        expected = tiny.judge(folder)(torch.tensor([LONG])).logits[0]
    found = Rig(folder, "cuda", length=len(LONG), slots=1).logits(LONG, chunk=1100)
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.02 and worst_error(found, expected) < 0.15


def test_a_row_depends_on_no_chunk_draft_batch_padding_or_snapshot(tiny_model):
    assert worst_difference_between_rounds(Rig(tiny_model("qwen3_5_moe_text"), "cuda"), 0, 140) == 0


def test_a_span_that_does_not_go_on_from_its_state_is_not_finite(tiny_model):
    rig = Rig(tiny_model("qwen3_5_moe_text"), "cuda")
    rig.logits(LONG[:20])
    assert rig.round(Segment(0, 10, [5], 1)).isnan().all()


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    own = mtp.random_head(num_experts_per_tok=8)
    return own.save(tmp_path_factory.mktemp("mtp")), own


@pytest.fixture(scope="module")
def engine(gpu, head):
    drafting = {"adaptive": False, "num_speculative_tokens": 4, "quantization": "none"}
    options = {"backend": "cuda", "max_model_len": 512, "threads": None}
    with closing(engines.start(head[0], drafting, **options)) as started:
        yield started


def test_an_mtp_heads_logits_match_transformers_layers(engine, head):
    for cached in (0, 96):
        asked = engines.request(LONG[:100], max_tokens=6, temperature=0, ignore_eos=True)
        reply, drafts = recorded_draft_logits(engine, asked)
        assert reply.finish.cached_tokens == cached and drafts
        for tokens, logits in drafts:
            assert worst_error(logits[:1], head[1].chain(tokens, 1)) < 0.06
        errors = [worst_error(logits, head[1].chain(tokens, 4)) for tokens, logits in drafts]
        assert min(errors) < 0.06  # a near tie may part two chains


@pytest.mark.emulated
@pytest.mark.parametrize("waits_by_round", ["may queue"], indirect=True)
def test_a_chain_of_drafts_leaves_a_round_its_two_waits(engine, waits_by_round):
    """The head's context is queued once the round's tokens are known, and the next draft waits."""
    asked = [
        engines.request(LONG[9 : 40 + n], max_tokens=6, seed=n, ignore_eos=True) for n in (0, 1)
    ]
    replies = [wait() for wait in [engines.submit(engine, each) for each in asked]]
    assert all(reply.finish.speculation.total("mtp").drafted_at(3) for reply in replies)
    assert max(map(len, waits_by_round)) == 2, waits_by_round
    assert engines.ask(engine, replace(asked[0], speculate=False)).visible == replies[0].visible
