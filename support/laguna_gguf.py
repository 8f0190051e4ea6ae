"""A GGUF file with the tensors and types of unsloth's Laguna-S-2.1-UD-Q2_K_XL, and no weights."""

from gguf import GGMLQuantizationType as Type

from support import ggufs, tiny

LAYERS, WIDTH, VOCABULARY, EXPERTS, INNER = 48, 3072, 100_352, 256, 1024
HEADS = [48, 72, 72, 72] * 12
KEYS = {
    ".block_count": LAYERS,
    ".context_length": 262_144,
    ".embedding_length": WIDTH,
    ".feed_forward_length": 12_288,
    ".attention.head_count": HEADS,
    ".attention.head_count_kv": 8,
    ".attention.key_length": 128,
    ".attention.layer_norm_rms_epsilon": 1e-6,
    ".attention.sliding_window": 512,
    ".rope.dimension_count": 64,
    ".rope.dimension_count_swa": 128,
    ".rope.freq_base": 5e5,
    ".rope.freq_base_swa": 1e4,
    ".rope.scaling.type": "yarn",
    ".rope.scaling.factor": 32.0,
    ".rope.scaling.original_context_length": 8192,
    ".leading_dense_block_count": 1,
    ".expert_count": EXPERTS,
    ".expert_used_count": 10,
    ".expert_feed_forward_length": INNER,
    ".expert_shared_feed_forward_length": INNER,
    ".expert_gating_func": 2,
    ".expert_weights_norm": True,
    ".expert_weights_scale": 2.5,
}


def write_sparse_q2_k_xl(folder):
    """Its tensors read as zeros and take no disk space."""
    tiny.write_tokenizer(folder)
    keys = KEYS | ggufs.vocabulary(folder)
    return ggufs.write_in_turn(folder / "UD-Q2_K_XL.gguf", "laguna", keys, _tensors())


def _tensors():
    yield "token_embd.weight", (VOCABULARY, WIDTH), Type.Q5_K
    yield "output.weight", (VOCABULARY, WIDTH), Type.Q4_K
    yield "output_norm.weight", (WIDTH,), Type.F32
    for layer in range(LAYERS):
        for name, shape, kind in _layer(layer):
            yield f"blk.{layer}.{name}.{'bias' if name == 'exp_probs_b' else 'weight'}", shape, kind


def _layer(layer):
    is_last, queries = layer == LAYERS - 1, HEADS[layer] * 128
    coarse, fine = (Type.Q6_K, Type.Q8_0) if is_last else (Type.Q5_K, Type.Q6_K)
    yield from ((name, (WIDTH,), Type.F32) for name in ("attn_norm", "ffn_norm"))
    yield from ((name, (128,), Type.F32) for name in ("attn_q_norm", "attn_k_norm"))
    yield "attn_q", (queries, WIDTH), coarse
    yield from ((name, (1024, WIDTH), fine) for name in ("attn_k", "attn_v"))
    yield "attn_gate", (HEADS[layer], WIDTH), coarse
    yield "attn_output", (WIDTH, queries), coarse
    if layer == 0:
        yield from _mlp("", (), 12_288, coarse, fine)
        return
    yield "ffn_gate_inp", (EXPERTS, WIDTH), Type.F32
    yield "exp_probs_b", (EXPERTS,), Type.F32
    yield from _mlp("_shexp", (), INNER, coarse, fine)
    up = Type.IQ3_XXS if is_last else Type.IQ2_XS
    yield from _mlp("_exps", (EXPERTS,), INNER, up, Type.IQ4_XS if layer >= 46 else Type.IQ3_XXS)


def _mlp(suffix, stack, inner, up, down):
    yield from ((f"ffn_{name}{suffix}", (*stack, inner, WIDTH), up) for name in ("gate", "up"))
    yield f"ffn_down{suffix}", (*stack, WIDTH, inner), down
