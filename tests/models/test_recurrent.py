"""Models with delta nets: their logits against transformers, and rows that depend on no round."""

import pytest
import torch

from leadout.backends.batch import Segment
from support import tiny
from support.recurrent import worst_difference_between_rounds
from support.rig import BACKENDS, KERNELS, MLX, Rig, worst_error

LONG = tiny.random_tokens(2100)


@pytest.mark.parametrize("family", tiny.RECURRENT_FAMILIES)
def test_every_row_of_a_long_text_matches_transformers(tmp_path, family):
    def ours(backend, dtype):
        return Rig(tmp_path, backend, cache_dtype=dtype, length=len(LONG)).logits(LONG, chunk=700)

    def theirs():
        with torch.no_grad():
            return tiny.judge(tmp_path)(torch.tensor([LONG])).logits[0]

    tiny.write_model(tmp_path, family)
    for backend in ("reference", *MLX):
        assert worst_error(ours(backend, torch.float32), theirs()) < 1e-4, backend
    # The CPU's widest cache is BF16, and its rounding is all that may show.
    tiny.choose_every_expert(tmp_path)
    rounded = ours("reference", torch.bfloat16)
    for kernels in KERNELS:
        assert worst_error(found := ours(kernels, torch.bfloat16), theirs()) < 0.03, kernels
        assert worst_error(found, rounded) < 2e-3, kernels


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_depends_on_no_chunk_draft_batch_or_snapshot(tiny_model, backend):
    for seed in range(3 if backend in KERNELS else 1):
        rig = Rig(tiny_model("qwen3_5_moe_text"), backend, threads=seed + 1)
        assert worst_difference_between_rounds(rig, seed) <= (0 if backend in KERNELS else 2e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("position", [10, 45])
def test_a_span_that_does_not_go_on_from_its_state_is_refused(tiny_model, backend, position):
    rig = Rig(tiny_model("qwen3_5_text"), backend)
    rig.logits(LONG[:40])
    with pytest.raises(ValueError, match="does not go on"):
        rig.round(Segment(0, position, [5], 1))


@pytest.mark.parametrize("backend", ["reference", *KERNELS[:1]])
def test_a_fault_spoils_the_later_rows_unless_it_is_rejected(tmp_path, backend):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][tiny.MASK] = torch.inf

    tiny.edit_tensors(tiny.write_model(tmp_path, "qwen3_5_text"), spoil)
    rig = Rig(tmp_path, backend)
    expected = rig.logits(LONG[:8])
    drafted = rig.logits([*LONG[:4], tiny.MASK, *LONG[5:8]])
    assert drafted[:4].equal(expected[:4]) and drafted[4:].isnan().all()
    assert rig.logits(LONG[4:8], start=4).equal(expected[4:])
