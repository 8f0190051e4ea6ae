"""Models with delta nets: their logits against transformers, and rows that depend on no round."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
import transformers

from leadout.backends.batch import Segment
from leadout.config.engine import EngineOptions
from leadout.loader.resolve import resolve
from support import foreign, tiny
from support.engines import ask, request, start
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


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    """As Qwen publishes them: nested settings, a vision tower, and two end tokens."""
    folder, kinds = tmp_path_factory.mktemp("qwen"), 3 * ["linear_attention"] + ["full_attention"]
    text = tiny.build_model("qwen3_5_moe_text", num_hidden_layers=4, layer_types=kinds).config
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text.to_dict() | {"num_experts_per_tok": 8}, vision_config=vision
    )
    model = tiny.randomize(transformers.Qwen3_5MoeForConditionalGeneration(config))
    with torch.no_grad():
        expected = model(torch.tensor([LONG[:80]])).logits[0]
    model.save_pretrained(folder, save_original_format=False)
    tiny.write_tokenizer(folder)
    (folder / "generation_config.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<mask>"}')
    return folder, expected


def test_a_checkpoint_with_a_vision_tower_serves_its_text_model(multimodal):
    folder, expected = multimodal
    found = Rig(folder, cache_dtype=torch.float32).logits(LONG[:80])
    assert worst_error(found, expected) < 1e-4
    assert resolve(EngineOptions(model=str(folder))).end_tokens == {tiny.END, tiny.MASK}


@pytest.mark.skipif(not MLX, reason="MLX is not installed")
def test_mlx_lms_conversion_matches_its_logits(multimodal, tmp_path):
    folder = foreign.to_mlx(multimodal[0], tmp_path / "mlx", q_bits=6, q_group_size=32)
    expected = foreign.mlx_logits(folder, LONG[:80])
    for backend in ("reference", "mlx"):
        found = Rig(folder, backend, cache_dtype=torch.float32).logits(LONG[:80])
        assert worst_error(found, expected) < 0.01, backend
    errors = (Rig(folder, KERNELS[0]).logits(LONG[:80]) - expected).norm(dim=1)
    assert (errors / expected.norm(dim=1)).median() < 0.1  # its activations have 8 bits


@pytest.mark.parametrize("backend", [*KERNELS[:1], *MLX])
def test_a_conversation_resumes_from_the_disk_with_the_same_reply(trained_mtp, tmp_path, backend):
    first = request(LONG[:300], seed=0, ignore_eos=True, max_tokens=40)
    options = {"backend": "mlx" if backend == "mlx" else "cpu", "kv_cache_dir": str(tmp_path)}
    with closing(start(trained_mtp[0], {}, **options)) as engine:
        second = replace(first, prompt=[*first.prompt, *ask(engine, first).ids, 5, 6])
        expected = ask(engine, replace(second, reuse_cached_prefix=False))
    with closing(start(trained_mtp[0], {}, **options)) as engine:
        reply = ask(engine, second)
    assert reply.finish.cached_tokens == 320 and reply.ids == expected.ids


@pytest.mark.parametrize("kind", ["generic", "dflash2"])
def test_a_dflash_drafter_changes_no_reply_cold_or_cached(tiny_model, tiny_drafters, kind):
    model, asked = (
        tiny_model("qwen3_5_text"),
        request(LONG[:200], seed=0, max_tokens=50, logprobs=1),
    )
    with closing(start(model)) as engine:
        expected = ask(engine, asked).visible
    drafting = {"model": str(tiny_drafters[kind].folder), "adaptive": False}
    with closing(start(model, drafting, max_num_batched_tokens=64)) as engine:
        cold, cached = ask(engine, asked), ask(engine, asked)
    assert cold.visible == cached.visible == expected and cached.finish.cached_tokens == 192
    assert cold.finish.speculation.total("dflash").drafted
