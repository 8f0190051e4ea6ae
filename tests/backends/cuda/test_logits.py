"""Every row of a tiny model's logits against the reference, far beyond its window."""

import json

import pytest
import torch

pytest.importorskip("triton")

from leadout.backends.cuda.attention import Attention
from leadout.models.precision import Conversion
from support import laguna_files, tiny
from support.rig import Rig, worst_error

TOKENS = tiny.random_tokens(4 * tiny.WINDOW + 10)
QUANTIZED = {"conversion": Conversion("nvfp4", "8bit"), "cache_dtype": torch.int8}
TOLERANCE = 0.04


def logits(rig):
    """A prefill, and then rounds of two sizes."""
    prefill, start = rig.logits(TOKENS[:-21]), len(TOKENS) - 21
    return torch.cat([prefill, rig.logits(TOKENS[start:], 20, start=start)])


@pytest.mark.parametrize(
    ("family", "variant", "options"),
    [("laguna", "laguna", QUANTIZED), ("granitemoe", "generic", {})],
)
def test_logits_and_draft_logits(unrouted_model, tmp_path, family, variant, options):
    """A wrong drafter would pass every test of replies."""
    model = unrouted_model(family)
    config = json.loads((model / "config.json").read_text())
    drafter = laguna_files.write_random_drafter(tmp_path / "d", config, layers=2, variant=variant)
    rigs = [Rig(model, name, drafter=drafter, **options) for name in ("cuda", "reference")]
    assert worst_error(*map(logits, rigs)) < TOLERANCE
    assert worst_error(*(rig.draft(9, len(TOKENS), 3) for rig in rigs)) < TOLERANCE


@pytest.mark.parametrize("precision", ["6bit", "5bit"])
def test_dense_weights_that_are_quantised_on_the_card(tmp_path, precision):
    model = tiny.write_model(tmp_path, "llama", hidden_size=256, num_hidden_layers=1)
    options, tokens = {"conversion": Conversion(dense=precision)}, TOKENS[:3]
    ours, reference = (Rig(model, name, **options) for name in ("cuda", "reference"))
    assert worst_error(whole := ours.logits(tokens), reference.logits(tokens)) < TOLERANCE
    assert torch.equal(ours.logits(tokens, 1), whole)


def test_a_missing_window_would_show(unrouted_model, monkeypatch):
    rigs = [Rig(unrouted_model(), name, **QUANTIZED) for name in ("cuda", "reference")]
    attend = Attention.attend

    def endless(block, *arguments):
        block._reach = 2**30, 0
        return attend(block, *arguments)

    monkeypatch.setattr(Attention, "attend", endless)
    assert worst_error(*(rig.logits(TOKENS) for rig in rigs)) > 4 * TOLERANCE
