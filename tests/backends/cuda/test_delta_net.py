"""Models with delta nets, against transformers and from round to round."""

import pytest
import torch

pytest.importorskip("triton")

from leadout.backends.batch import Segment
from support import tiny
from support.recurrent import worst_difference_between_rounds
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
