"""A tiny Laguna with its drafter, through the engine."""

import pytest

pytest.importorskip("triton")
pytest.importorskip("llguidance")
pytest.importorskip("gguf")
pytest.importorskip("dflash")
pytest.importorskip("compressed_tensors")

import engines
import tiny
from leadout.models.precision import Conversion
from rig import FP8, Rig, relative_error

QUANTIZED = {"quantization": "nvfp4", "kv_cache_dtype": "fp8"}


def test_it_generates_the_references_tokens(tmp_path, tiny_drafters):
    model = tiny.write_model(tmp_path, sliding_window=8)
    request = engines.request(
        tiny.random_tokens(9), max_tokens=4, temperature=0.7, top_k=20, seed=1
    )
    drafting = {"model": str(tiny_drafters["laguna"].folder), "num_speculative_tokens": 2}
    replies = []
    for backend, speculative in [("reference", None), ("cuda", drafting | {"adaptive": False})]:
        options = {"backend": backend, "max_model_len": 64, "threads": None, **QUANTIZED}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("leadout.engine.loading._WARM_UP_ROWS", (1,))
            engine = engines.start(model, speculative, **options)
        try:
            replies.append(engines.ask(engine, request))
        finally:
            engine.close()
    assert replies[1].ids == replies[0].ids and len(replies[0].ids) == 4
    assert replies[1].finish.speculation is not None


@pytest.mark.parametrize(
    ("family", "drafter", "options"),
    [
        ("laguna", "laguna", {"conversion": Conversion("nvfp4", "8bit"), "cache_dtype": FP8}),
        ("granitemoe", "generic", {}),
    ],
)
def test_logits_and_draft_logits(tiny_model, tiny_drafters, family, drafter, options):
    """A wrong drafter would pass the test above."""
    folder, tokens = tiny_drafters[drafter].folder, tiny.random_tokens(6)
    rigs = [
        Rig(tiny_model(family), name, drafter=folder, **options) for name in ("cuda", "reference")
    ]
    assert relative_error(*(rig.logits(tokens) for rig in rigs)) < 0.05
    assert relative_error(*(rig.draft(9, len(tokens), 3) for rig in rigs)) < 0.05
