"""Each family's logits against transformers."""

import pytest
import torch

from leadout.models.precision import Conversion
from support import tiny
from support.rig import FP8, KERNELS, MLX, Rig, mean_kl, relative_error, worst_error

TOKENS = tiny.random_tokens(3 * tiny.WINDOW)


def expected_logits(folder):
    with torch.no_grad():
        return tiny.judge(folder)(torch.tensor([TOKENS])).logits[0]


def assert_matches_transformers(folder):
    expected = expected_logits(folder)
    for backend in ("reference", *MLX):
        logits = Rig(folder, backend, cache_dtype=torch.float32).logits(TOKENS, chunk=50)
        assert worst_error(logits, expected) < 1e-4, backend


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_reference_and_mlx_match_transformers(tiny_model, family):
    assert_matches_transformers(tiny_model(family))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("laguna", {"gating": "per-element"}),
        ("laguna", {"gating": True, "moe_router_logit_softcapping": 1.5}),
        ("laguna", {"gating": False}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
        ("llama", {"rope_parameters": {**tiny.YARN, "rope_theta": 1e4, "attention_factor": 1.0}}),
        ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9}),
        ("qwen3", {"dtype": torch.float16, "shard_size": "100KB", "tie_word_embeddings": True}),
        ("granitemoe", {"dtype": torch.float32}),
    ],
)
def test_variants_match_transformers_on_each_back_end(tmp_path, family, overrides):
    assert_matches_transformers(tiny.write_model(tmp_path, family, **overrides))
    logits = Rig(tiny.choose_every_expert(tmp_path), KERNELS[0]).logits(TOKENS)
    assert worst_error(logits, Rig(tmp_path).logits(TOKENS)) < 1e-3


def test_lagunas_older_rotary_spelling_gives_the_same_model(tmp_path, tiny_model):
    tables = tiny.SETTINGS["laguna"]["rope_parameters"]
    tiny.edit_config(
        tiny.write_model(tmp_path),
        rope_parameters=tables["full_attention"],
        swa_rope_parameters=tables["sliding_attention"],
    )
    assert torch.equal(Rig(tmp_path).logits(TOKENS), Rig(tiny_model()).logits(TOKENS))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("conversion", "cache_dtype", "tolerance"),
    [
        (Conversion(), torch.bfloat16, 1e-3),
        (Conversion(), FP8, 2e-3),
        (Conversion(), torch.int8, 0.04),
        (Conversion("nvfp4", "8bit"), torch.bfloat16, 0.04),
    ],
)
def test_kernels_match_the_reference(
    unrouted_model, kernels, family, conversion, cache_dtype, tolerance
):
    options = {"conversion": conversion, "cache_dtype": cache_dtype}
    found, expected = (
        Rig(unrouted_model(family), name, **options).logits(TOKENS)
        for name in (kernels, "reference")
    )
    assert worst_error(found, expected) < tolerance


def test_the_loosest_tolerance_admits_no_missing_window_and_no_wrong_row(unrouted_model, tmp_path):
    expected, loosest = Rig(unrouted_model()).logits(TOKENS), 0.08
    tiny.edit_config(tiny.choose_every_expert(tiny.write_model(tmp_path)), sliding_window=4096)
    assert worst_error(Rig(tmp_path, KERNELS[0]).logits(TOKENS), expected) > 2 * loosest
    for wrong in (torch.nan, expected[76]):
        damaged = expected.clone()
        damaged[77] = wrong
        assert not worst_error(damaged, expected) < loosest


@pytest.mark.parametrize("backend", ["reference", *KERNELS, *MLX])
@pytest.mark.parametrize("head_dim", [96, 128])
def test_the_int8_cache_holds_with_key_channels_that_stand_out(tmp_path, backend, head_dim):
    """Two slow-turning channels are 20 times the others, and the queries' as much smaller."""

    def shift(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("k_norm.weight", "q_norm.weight")):
                tensor[[head_dim // 2 - 1, head_dim - 1]] *= 20 if "k_norm" in name else 1 / 20

    tiny.edit_tensors(tiny.write_model(tmp_path, "qwen3", head_dim=head_dim), shift)
    exact, tokens = expected_logits(tmp_path), TOKENS
    int8, fp8 = (
        Rig(tmp_path, backend, cache_dtype=each).logits(tokens) for each in (torch.int8, FP8)
    )
    assert mean_kl(int8, exact) < min(0.004, mean_kl(fp8, exact) / 2)


@pytest.mark.parametrize("cache_dtype", [FP8, torch.int8])
def test_an_8_bit_cache_keeps_tiny_values(tmp_path, cache_dtype):
    def shrink_values(tensors):
        for name in tensors:
            tensors[name] *= 2**-12 if "v_proj" in name else 2**12 if "o_proj" in name else 1

    tiny.edit_tensors(tiny.write_model(tmp_path, "llama"), shrink_values)
    logits = Rig(tmp_path, KERNELS[0], cache_dtype=cache_dtype).logits(TOKENS)
    assert relative_error(logits, expected_logits(tmp_path)) < 0.06


@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")])
@pytest.mark.parametrize("backend", ["reference", KERNELS[0]])
def test_stored_cache_scales_are_used_by_the_fp8_cache_alone(tmp_path, names, backend):
    def error_with(value_scale, cache_dtype):
        scales = {
            f"model.layers.{layer}.self_attn.{name}": torch.tensor([scale], dtype=torch.bfloat16)
            for layer in range(3)
            for name, scale in zip(names, (0.032, value_scale), strict=True)
        }
        tiny.edit_tensors(tmp_path, lambda tensors: tensors.update(scales))
        return relative_error(Rig(tmp_path, backend, cache_dtype=cache_dtype).logits(TOKENS), exact)

    exact = expected_logits(tiny.write_model(tmp_path, "llama"))
    assert error_with(0.017, FP8) < 0.06
    assert error_with(0.0001, FP8) > 0.2  # clips every value
    assert error_with(0.0001, torch.bfloat16) < 0.01
