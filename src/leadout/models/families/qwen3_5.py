"""Qwen3.5, 3.6 and 3.8: gated delta nets between attention layers, and a head for drafting."""

import logging
from dataclasses import replace

from leadout.backends.interface import DELTA_TAPS, DeltaSettings, Routing
from leadout.checkpoints.gguf.matrices import GgufTensor
from leadout.errors import CheckpointError
from leadout.models.layout import (
    AttentionLayout,
    DeltaLayout,
    ExpertsLayout,
    LayerLayout,
    MixerLayout,
    ModelLayout,
    MtpLayout,
)
from leadout.models.parts import MAX_HEAD_DIM, Parts
from leadout.models.rotary import flat_section, read_rotary

log = logging.getLogger(__name__)

_KINDS = ("linear_attention", "full_attention")
_VISION = ("model.visual.", "visual.", "vision_tower.")
# The head was trained to look one token ahead, and its guesses are of little use beyond so many.
_MTP_DEPTH = 15


def describe(parts: Parts) -> ModelLayout:
    config, names = parts.config, parts.layer_names
    config.expect("attn_output_gate", True)
    config.expect("output_gate_type", "swish", "silu")
    config.expect("linear_conv_kernel_dim", DELTA_TAPS)
    config.expect("mlp_only_layers", [])
    period = config.count("full_attention_interval", 4)
    kinds = config.per_layer(
        "layer_types", [_KINDS[index % period == period - 1] for index in range(len(names))]
    )
    if set(kinds) != set(_KINDS):
        raise config.fault(f"the layer types must be {' and '.join(_KINDS)}")
    # MLX and GGUF files have added the 1 to their norms, and are told by the convolution's shape.
    first = parts.catalog.claim(f"{names[kinds.index(_KINDS[0])]}.linear_attn.conv1d.weight")
    parts.norm_offset = float(first.shape[1:] == (1, DELTA_TAPS))
    layers = [
        _layer(parts, name, (_delta_net if kind == _KINDS[0] else _attention)(parts, name))
        for name, kind in zip(names, kinds, strict=True)
    ]
    if parts.catalog.discard_under(*_VISION):
        log.info("This model's vision tower is skipped, so it takes text only.")
    model = parts.model(layers)
    try:
        return replace(
            model, mtp=_mtp(parts, model) if parts.catalog.has_matrix("mtp.fc") else None
        )
    except CheckpointError as error:
        log.warning("This model's MTP head cannot be used: %s.", error)
        parts.catalog.discard_under("mtp.")
        return model


def _layer(parts: Parts, name: str, mixer: MixerLayout) -> LayerLayout:
    config, module = parts.config, f"{name}.mlp"
    if "moe" not in config.text("model_type"):
        return parts.layer(name, mixer)
    count = config.count("num_experts")
    experts = ExpertsLayout(
        Routing(top_k=parts.top_k(count), score="softmax", normalize=True),
        parts.catalog.matrix(f"{module}.gate", count, parts.hidden_size),
        parts.experts(module, count, "moe_intermediate_size"),
        shared_gate=parts.catalog.matrix(f"{module}.shared_expert_gate", 1, parts.hidden_size),
    )
    shared = parts.mlp(f"{module}.shared_expert", "shared_expert_intermediate_size")
    return parts.layer(name, mixer, experts=experts, shared=shared)


def _attention(parts: Parts, layer: str) -> AttentionLayout:
    rotary = read_rotary(flat_section(parts.config), parts.config, parts.head_dim, share=0.25)
    settings = replace(parts.settings(rotary=rotary), gate_function="sigmoid")
    return parts.attention(layer, settings, head_norms=True, query_holds_gates=True)


def _delta_net(parts: Parts, layer: str) -> DeltaLayout:
    config, catalog, module = parts.config, parts.catalog, f"{layer}.linear_attn"
    dim, hidden = config.count("linear_key_head_dim", most=MAX_HEAD_DIM), parts.hidden_size
    config.expect("linear_value_head_dim", dim)
    keys, values = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if values % keys:
        raise config.fault(f"{values} value heads cannot share {keys} key heads evenly")
    channels, convolution = (2 * keys + values) * dim, catalog.claim(f"{module}.conv1d.weight")
    if [size for size in convolution.shape if size > 1] != [channels, DELTA_TAPS]:
        raise catalog.misshapen(convolution, convolution.shape, (channels, 1, DELTA_TAPS))
    # llama.cpp's converter reorders the value heads, and stores the rates themselves.
    is_gguf = isinstance(convolution, GgufTensor)
    return DeltaLayout(
        settings=DeltaSettings(head_dim=dim, key_heads=keys, value_heads=values, is_tiled=is_gguf),
        input_norm=parts.norm(f"{layer}.input_layernorm"),
        convolved=catalog.matrix(f"{module}.in_proj_qkv", channels, hidden),
        gate=catalog.matrix(f"{module}.in_proj_z", values * dim, hidden),
        decay=catalog.matrix(f"{module}.in_proj_a", values, hidden),
        strength=catalog.matrix(f"{module}.in_proj_b", values, hidden),
        output=catalog.matrix(f"{module}.out_proj", hidden, values * dim),
        convolution=convolution,
        rates=catalog.tensor(f"{module}.A_log", values),
        has_log_rates=not is_gguf,
        decay_bias=catalog.tensor(f"{module}.dt_bias", values),
        output_norm=replace(parts.norm(f"{module}.norm", dim), offset=0.0),
    )


def _mtp(parts: Parts, target: ModelLayout) -> MtpLayout:
    parts.config.expect("mtp_num_hidden_layers", 1)
    parts.config.expect("mtp_use_dedicated_embeddings", False)
    layer = "mtp.layers.0"
    attention = _attention(parts, layer)
    return MtpLayout(
        taps=[len(target.layers) - 1],
        tap_norms=[target.final_norm],
        fuse=parts.catalog.matrix("mtp.fc", parts.hidden_size, 2 * parts.hidden_size),
        embedding_norm=parts.norm("mtp.pre_fc_norm_embedding"),
        hidden_norm=parts.norm("mtp.pre_fc_norm_hidden"),
        layers=[_layer(parts, layer, attention)],
        final_norm=parts.norm("mtp.norm"),
        block_size=1 + _MTP_DEPTH,
        embedding=None,
        head=None,
        token_offsets=None,
    )
