"""Draft logits against independent references. A wrong drafter would pass every output test."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

from leadout.backends.batch import Segment
from leadout.errors import CheckpointError
from support import judges, tiny
from support.rig import FP8, KERNELS, MLX, Rig, relative_error

TOKENS = tiny.random_tokens(140)
DEPTH = judges.BLOCK - 1
LENGTHS = (1, judges.DRAFT_WINDOW - 1, judges.DRAFT_WINDOW, judges.DRAFT_WINDOW + 1, 100)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["laguna", "generic"])
def drafter(request, tiny_drafters):
    return tiny_drafters[request.param]


def drafted(rig, length, chunk=None, depth=DEPTH):
    rig.logits(TOKENS[:length], chunk)
    return rig.draft(TOKENS[length], length, depth)


def error_against(drafter, model, rig, length, chunk=None):
    expected = drafter.logits(tiny.judge(model), TOKENS[:length], TOKENS[length])
    return relative_error(drafted(rig, length, chunk), expected)


@pytest.mark.parametrize("family", ["laguna", "granitemoe"])
@pytest.mark.parametrize("backend", ["reference", *MLX])
def test_drafts_match_before_and_past_the_window(tiny_model, drafter, family, backend):
    rig = Rig(tiny_model(family), backend, drafter=drafter.folder, cache_dtype=torch.float32)
    for length in LENGTHS:
        assert error_against(drafter, tiny_model(family), rig, length, chunk=7) < 1e-4


@pytest.mark.parametrize("backend", ["reference", *KERNELS])
@pytest.mark.parametrize(("cache_dtype", "tolerance"), [(torch.bfloat16, 0.005), (FP8, 0.06)])
def test_both_caches_and_any_chunking(tiny_model, drafter, backend, cache_dtype, tolerance):
    model = tiny_model("qwen3")
    rig = Rig(model, backend, drafter=drafter.folder, cache_dtype=cache_dtype)
    for length in LENGTHS:
        assert error_against(drafter, model, rig, length) < tolerance
    whole = drafted(rig, 100)
    for chunk in (1, 7, 64):
        assert torch.equal(drafted(rig, 100, chunk), whole)


@pytest.mark.parametrize("backend", ["reference", KERNELS[0], *MLX])
@pytest.mark.parametrize("is_causal", [False, True])
def test_generic_drafters_obey_is_causal(tiny_model, tmp_path, backend, is_causal):
    drafter = judges.GenericDrafter(tmp_path, is_causal=is_causal)
    rig = Rig(tiny_model("qwen3"), backend, drafter=tmp_path)
    assert error_against(drafter, tiny_model("qwen3"), rig, 60) < 0.005


@pytest.mark.parametrize(
    ("backend", "cache_dtype", "tolerance"),
    [
        *((name, torch.float32, 1e-4) for name in ("reference", *MLX)),
        *((name, torch.bfloat16, 0.01) for name in KERNELS),
        (KERNELS[0], FP8, 0.12),
    ],
)
def test_dflash2_logits(tiny_model, tiny_drafters, backend, cache_dtype, tolerance):
    drafter, model = tiny_drafters["dflash2"], tiny_model("qwen3")
    rig = Rig(model, backend, drafter=drafter.folder, cache_dtype=cache_dtype)
    for length in (3, 100):
        assert error_against(drafter, model, rig, length) < tolerance


def test_rejected_rows_and_earlier_blocks_leave_no_trace(tiny_model, drafter):
    rig = Rig(tiny_model(), KERNELS[0], drafter=drafter.folder)
    expected = drafted(rig, 70)
    rig.logits(TOKENS[:58])
    for start in range(58, 70, 3):
        rig.draft(TOKENS[start], start, DEPTH)
        rig.round(Segment(0, start, [*TOKENS[start : start + 3], 5, 6, 7, 8, 9], 8))
    assert torch.equal(rig.draft(TOKENS[70], 70, DEPTH), expected)


@pytest.mark.parametrize("seed", range(4))
def test_context_that_waited_while_paused_or_was_left_by_another_request(tiny_model, drafter, seed):
    rng, rig = random.Random(seed), Rig(tiny_model(), KERNELS[0], drafter=drafter.folder)
    cold = Rig(tiny_model(), KERNELS[0], drafter=drafter.folder)
    rig.logits(tiny.random_tokens(rng.randrange(1, 60), seed + 1), chunk=3)
    length = 0
    while length < 130:
        kept, rejected = rng.randint(1, 5), [9] * rng.choice([0, 0, 3, 20])
        rig.round(
            Segment(1, length, [8] * kept, 0),
            Segment(0, length, TOKENS[length:][:kept] + rejected, 1),
        )
        length += kept
        if rng.random() < 0.15:
            assert torch.equal(rig.draft(TOKENS[length], length, DEPTH), drafted(cold, length))
    assert torch.equal(rig.draft(TOKENS[length], length, DEPTH), drafted(cold, length))


def test_a_short_causal_block_is_the_start_of_a_long_one(tiny_model, tiny_drafters):
    rig = Rig(tiny_model(), KERNELS[0], drafter=tiny_drafters["laguna"].folder)
    assert torch.equal(drafted(rig, 50, depth=3), drafted(rig, 50)[:3])


def test_every_tensor_changes_the_drafts(tiny_model, drafter, tmp_path):
    expected = drafted(Rig(tiny_model(), KERNELS[0], drafter=drafter.folder), 30)
    for name in load_file(drafter.folder / "model.safetensors"):
        shutil.copytree(drafter.folder, tmp_path, dirs_exist_ok=True)
        tiny.edit_tensors(tmp_path, lambda tensors, name=name: tensors[name][::2].mul_(2))
        found = drafted(Rig(tiny_model(), KERNELS[0], drafter=tmp_path), 30)
        assert relative_error(found, expected) > 1e-3, name


def test_a_laguna_drafters_window_and_rotary_are_never_guessed(tiny_model, tiny_drafters, tmp_path):
    folder = tiny_drafters["laguna"].folder
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    nested = {"sliding_attention": {"rope_theta": 5e5}}
    tiny.edit_config(tmp_path, layer_types=None, rope_theta=None, rope_parameters=nested)
    found, expected = (drafted(Rig(tiny_model(), drafter=each), 60) for each in (tmp_path, folder))
    assert torch.equal(found, expected)
    tiny.edit_config(tmp_path, rope_parameters=None)
    with pytest.raises(CheckpointError, match="no rotary settings"):
        Rig(tiny_model(), drafter=tmp_path)


def test_a_reduced_head_names_the_targets_tokens(tiny_model, tiny_drafters, tmp_path):
    folder, kept = tiny_drafters["generic"].folder, torch.arange(5, tiny.VOCAB, 3)
    head = load_file(tiny_model() / "model.safetensors")["lm_head.weight"][kept]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    reduced = {"lm_head.weight": head, "d2t": kept - torch.arange(len(kept))}
    tiny.edit_tensors(tmp_path, lambda tensors: tensors.update(reduced))
    tiny.edit_config(tmp_path, draft_vocab_size=len(kept))
    rig = Rig(tiny_model(), KERNELS[0], drafter=tmp_path)
    assert rig.drafter.tokens.tolist() == kept.tolist()
    whole = drafted(Rig(tiny_model(), KERNELS[0], drafter=folder), 30)
    assert torch.equal(drafted(rig, 30), whole[:, kept])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 128}, "hidden_size 128 and the target 64; use the drafter that"),
        ({"vocab_size": 1000}, "vocab_size 1000 and the target 288"),
        ({"intermediate_size": 64}, r"gate_proj.weight .* shape \[96, 64\].* implies \[64, 64\]"),
        ({"dflash_config": {**judges.DFLASH, "target_layer_ids": [0, 3]}}, "taps layers"),
        ({"num_target_layers": 48}, "num_target_layers 48 and the target 3"),
        ({"architectures": ["DSparkDraftModel"]}, "DSparkDraftModel is not supported"),
        ({"architectures": ["DFlash2DraftModel"]}, "conv_kernel_size"),
        (judges.DFLASH2, "lacks the tensor layers.0.attention_conv.base_kernel"),
        (judges.DFLASH2 | {"conv_group_size": 7}, "conv_group_size must divide hidden_size"),
    ],
)
def test_a_drafter_that_does_not_fit(tiny_model, tiny_drafters, tmp_path, changes, message):
    shutil.copytree(tiny_drafters["generic"].folder, tmp_path, dirs_exist_ok=True)
    tiny.edit_config(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=message):
        Rig(tiny_model(), drafter=tmp_path)
