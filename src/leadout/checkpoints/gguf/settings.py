"""A GGUF file's keys, as the `config.json` that they came from. Defaults are llama.cpp's."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from leadout.checkpoints.config import MAX_LAYERS, Config
from leadout.checkpoints.files import parse_object
from leadout.checkpoints.gguf.container import GgufFile
from leadout.checkpoints.gguf.names import ROTARY_DIVISORS, SELECTOR, TAP_NORMS, stored_tensor
from leadout.checkpoints.gguf.vocabulary import end_tokens
from leadout.checkpoints.stored import read_vector
from leadout.errors import CheckpointError

MASK_TOKEN = "tokenizer.ggml.mask_token_id"
# What `train-drafter` notes of its target: a JSON object, as text.
FINGERPRINT, FINGERPRINT_IN_CONFIG = "leadout.target_fingerprint", "leadout_target_fingerprint"
# Every drafter of Laguna's kind has had this window, and all but the first this base.
LAGUNA_DRAFTER_WINDOW = 512
LAGUNA_DRAFTER_THETA = 500_000.0
USUAL_THETA = 10_000.0
# They have the same names in a config.
DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")

_MAX_EXPERTS = 4096
_SIGMOID = 2
_LAYER_TYPES = ("full_attention", "sliding_attention")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
# Keys that change the computation in a way that no family has, each with its neutral values.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "hidden_activation": ("silu",),
    "attention.value_scale": (1,),
    "attention.rope_pattern": (None,),
    "attention.clamp_kqv": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "expert_group_count": (0, 1),
}

Values = dict[str, Any]


def model_config(file: GgufFile) -> Config:
    if file.architecture not in _ARCHITECTURES:
        raise file.keys.fault(
            f"the architecture {file.architecture!r} is not supported in GGUF; "
            f"the supported ones are {', '.join(_ARCHITECTURES)}"
        )
    keys = own_keys(file)
    for key, neutral in _NEUTRAL.items():
        keys.expect(key, *neutral)
    hidden, heads = keys.count("embedding_length"), _heads(keys)
    head_dim = keys.count("attention.key_length", hidden // heads[0])
    keys.expect("attention.value_length", head_dim)
    embedding = file.tensors.get("token_embd.weight")
    common = {
        "model_type": file.architecture,
        "hidden_size": hidden,
        "intermediate_size": keys.count(
            "feed_forward_length", 1 if file.architecture == "qwen35moe" else None
        ),
        "num_hidden_layers": len(heads),
        "num_attention_heads": heads[0],
        "num_key_value_heads": keys.count("attention.head_count_kv", heads[0]),
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "vocab_size": embedding.shape[0] if embedding else _listed_tokens(file),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    return Config(common | _ARCHITECTURES[file.architecture](file, keys, head_dim), str(file.path))


def generation_config(file: GgufFile) -> Config:
    values = {name: file.values.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return Config(values | {"eos_token_id": end_tokens(file)}, str(file.path))


def own_keys(file: GgufFile) -> Config:
    """Those under the architecture's name, without it. A list of equal counts is one count."""
    prefix = f"{file.architecture}."
    values = {k.removeprefix(prefix): v for k, v in file.values.items() if k.startswith(prefix)}
    for key, value in values.items():
        per_layer = key.endswith(("head_count", "head_count_kv", "feed_forward_length"))
        if per_layer and isinstance(value, list) and len(set(value)) == 1:
            values[key] = value[0]
    return Config(values, f"{file.path}, among the keys {prefix}*")


def is_laguna_drafter(file: GgufFile) -> bool:
    return TAP_NORMS in file.tensors or file.values.get("dflash.decoder_arch") == "laguna"


def _listed_tokens(file: GgufFile) -> int | None:
    return len(file.keys.items("tokenizer.ggml.tokens", str, [])) or None


def _heads(keys: Config) -> list[int]:
    layers, key = keys.count("block_count", most=MAX_LAYERS), "attention.head_count"
    if not isinstance(keys.values.get(key), list):
        return [keys.count(key)] * layers
    if min(heads := keys.per_layer(key, [1] * layers)) < 1:
        raise keys.fault(f"{key} must hold positive numbers")
    return heads


def _llama(file: GgufFile, keys: Config, head_dim: int) -> Values:
    keys.expect("expert_count", 0)
    return _whole_head_rotary(file, keys, head_dim)


def _granitemoe(file: GgufFile, keys: Config, head_dim: int) -> Values:
    keys.expect("rope.scaling.finetuned", True)  # Granite's switch for having no rotary at all
    return _whole_head_rotary(file, keys, head_dim) | {
        "num_local_experts": keys.count("expert_count", most=_MAX_EXPERTS),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "attention_multiplier": keys.number("attention.scale", head_dim**-0.5),
        "embedding_multiplier": keys.number("embedding_scale", 1.0),
        "residual_multiplier": keys.number("residual_scale", 1.0),
        "logits_scaling": keys.number("logit_scale", 1.0),
    }


def _whole_head_rotary(file: GgufFile, keys: Config, head_dim: int) -> Values:
    """These families turn all of a head's channels, and a converter may have interleaved them."""
    keys.expect("rope.dimension_count", head_dim)
    return {"rope_parameters": _rotary(file, keys, head_dim)}


def _qwen3moe(file: GgufFile, keys: Config, head_dim: int) -> Values:
    """In llama.cpp every layer has experts, and their weights are always normalised."""
    used = keys.count("expert_used_count")
    width = keys.count("expert_feed_forward_length", keys.count("feed_forward_length") // used)
    return _whole_head_rotary(file, keys, head_dim) | {
        "model_type": "qwen3_moe",
        "num_experts": keys.count("expert_count", most=_MAX_EXPERTS),
        "num_experts_per_tok": used,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
    }


def _qwen35(file: GgufFile, keys: Config, head_dim: int) -> Values:
    blocks, dim = keys.count("block_count"), keys.count("ssm.state_size")
    drafting = keys.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
    keys.expect("ssm.inner_size", (heads := keys.count("ssm.time_step_rank")) * dim)
    kinds = None
    if "attention.recurrent_layers" in keys:
        flags = keys.per_layer("attention.recurrent_layers", [True] * blocks)[: blocks - drafting]
        kinds = ["linear_attention" if flag else "full_attention" for flag in flags]
    return {
        "model_type": "qwen3_5",
        "num_hidden_layers": blocks - drafting,
        "mtp_num_hidden_layers": drafting,
        "layer_types": kinds,
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "rope_parameters": _rotary(file, keys, head_dim),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": dim,
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
    }


def _qwen35moe(file: GgufFile, keys: Config, head_dim: int) -> Values:
    return _qwen35(file, keys, head_dim) | {
        "model_type": "qwen3_5_moe",
        "num_experts": keys.count("expert_count", most=_MAX_EXPERTS),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
    }


def _laguna(file: GgufFile, keys: Config, head_dim: int) -> Values:
    keys.expect("expert_gating_func", _SIGMOID)
    heads, width = _heads(keys), keys.count("expert_feed_forward_length")
    window = keys.count("attention.sliding_window", 0, least=0)
    full = _rotary(file, keys, head_dim)
    sliding = {
        "rope_theta": keys.number("rope.freq_base_swa", full["rope_theta"]),
        "partial_rotary_factor": _share(keys, "rope.dimension_count_swa", head_dim)
        if "rope.dimension_count_swa" in keys
        else full["partial_rotary_factor"],
    }
    dense = keys.count("leading_dense_block_count", least=0, most=len(heads))
    return {
        "num_attention_heads_per_layer": heads,
        "sliding_window": window or None,
        "layer_types": _layer_types(keys, period=4) if window else None,
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "mlp_only_layers": list(range(dense)),
        "num_experts": keys.count("expert_count", most=_MAX_EXPERTS),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length", width),
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "moe_routed_scaling_factor": keys.number("expert_weights_scale", 1.0, zero=True) or 1.0,
    }


def _dflash(file: GgufFile, keys: Config, head_dim: int) -> Values:
    """Keys that a drafter of Laguna's kind has lost take that kind's values."""
    keys.expect("decoder_arch", "qwen3", "laguna")
    keys.expect("attention.scale", None)
    laguna, head = is_laguna_drafter(file), file.tensors.get("output.weight")
    window = keys.count("attention.sliding_window", LAGUNA_DRAFTER_WINDOW * laguna, least=0)
    full = [_LAYER_TYPES[0]] * keys.count("block_count")
    return {
        "architectures": ["DFlashLagunaForCausalLM" if laguna else "DFlashDraftModel"],
        "model_type": "laguna" if laguna else "qwen3",
        "sliding_window": window or None,
        "layer_types": _layer_types(keys, period=0) if window else full,
        "rope_parameters": _rotary(
            file, keys, head_dim, LAGUNA_DRAFTER_THETA if laguna else USUAL_THETA
        ),
        "gating": "blk.0.attn_gate.weight" in file.tensors,
        "draft_vocab_size": head.shape[0] if head else None,
        FINGERPRINT_IN_CONFIG: _fingerprint(file),
        "dflash_config": {
            "target_layer_ids": [index - 1 for index in keys.items("target_layers", int)],
            "block_size": keys.count("block_size", 16),
            "mask_token_id": file.keys.count(MASK_TOKEN, least=0),
            "causal": keys.values.get("attention.causal"),
            "input_embedding_scale": keys.number("embedding_scale", 1.0),
            "output_multiplier": keys.number("logit_scale", 1.0),
        }
        | {key: keys.count(key) for key in DFLASH2_KEYS if SELECTOR in file.tensors},
    } | ({"vocab_size": keys.count("vocab_size")} if "vocab_size" in keys else {})


def _fingerprint(file: GgufFile) -> Values | None:
    try:
        return parse_object(file.keys.text(FINGERPRINT).encode(), FINGERPRINT)
    except CheckpointError:
        return None  # the drafter works without it


def _layer_types(keys: Config, period: int) -> list[str]:
    """The pattern is a flag for each layer, or the period of the full layers (0: none)."""
    key, layers = "attention.sliding_window_pattern", keys.count("block_count")
    if not isinstance(pattern := keys.values.get(key), list):
        period = keys.count(key, period, least=0)
        return [_LAYER_TYPES[period == 0 or index % period > 0] for index in range(layers)]
    if len(pattern) != layers or not set(pattern) <= {False, True}:
        raise keys.fault(f"{key} must hold true or false for each of {layers} layers")
    return [_LAYER_TYPES[bool(slides)] for slides in pattern]


def _share(keys: Config, key: str, head_dim: int) -> float:
    """Times `head_dim` and rounded down, it must give the count again."""
    channels = keys.count(key, head_dim, most=head_dim)
    share = channels / head_dim
    return share if int(share * head_dim) == channels else math.nextafter(share, 1)


def _rotary(file: GgufFile, keys: Config, head_dim: int, theta: float = USUAL_THETA) -> Values:
    values: Values = {
        "rope_theta": keys.number("rope.freq_base", theta),
        "partial_rotary_factor": _share(keys, "rope.dimension_count", head_dim),
    }
    if (divisors := file.tensors.get(ROTARY_DIVISORS)) is not None:
        if divisors.kind != "F32" or not 0 < math.prod(divisors.shape) <= head_dim:
            raise file.keys.fault(f"{ROTARY_DIVISORS} must hold an F32 number for each rotary pair")
        values["frequency_divisors"] = read_vector(stored_tensor(divisors)).flatten().tolist()
    keys.expect("rope.scaling.type", "none", "linear", "yarn")
    legacy = keys.number("rope.scale_linear", 0.0, zero=True)
    factor = keys.number("rope.scaling.factor", legacy, zero=True)
    kind = keys.text("rope.scaling.type", "linear") if factor else "none"
    if kind != "yarn":
        keys.expect("rope.scaling.attn_factor", 1)
        return values | ({"rope_type": kind, "factor": factor} if kind == "linear" else {})
    amplitude = 1 + 0.1 * math.log(max(factor, 1))
    # Laguna's files hold either this or 1.0 here, and both mean this.
    if file.architecture != "laguna":
        amplitude = keys.number("rope.scaling.yarn_attn_factor", amplitude)
    return values | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": keys.count(
            "rope.scaling.original_context_length", keys.count("context_length")
        ),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
        "attention_factor": amplitude * keys.number("rope.scaling.attn_factor", 1),
    }


_ARCHITECTURES: Mapping[str, Callable[[GgufFile, Config, int], Values]] = {
    "granitemoe": _granitemoe,
    "laguna": _laguna,
    "llama": _llama,
    "qwen3": _whole_head_rotary,
    "qwen3moe": _qwen3moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35moe,
    "dflash": _dflash,
}
