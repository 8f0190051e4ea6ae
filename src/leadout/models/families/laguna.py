"""poolside's Laguna: full and window layers with their own heads and rotary; gated attention."""

from leadout.backends.interface import Rotary, Routing
from leadout.checkpoints.config import Config
from leadout.models.layout import ExpertsLayout, ModelLayout
from leadout.models.parts import Parts
from leadout.models.rotary import flat_section, read_rotary


def describe(parts: Parts) -> ModelLayout:
    config, count = parts.config, len(parts.layer_names)
    config.expect("moe_apply_router_weight_on_input", False)
    config.expect("swa_attention_sink_enabled", False)
    config.expect("moe_router_score_func", "sigmoid")
    heads = config.per_layer("num_attention_heads_per_layer", [parts.heads] * count)
    dense = config.items("mlp_only_layers", int, [0])
    kinds = config.per_layer(
        "mlp_layer_types", ["dense" if index in dense else "sparse" for index in range(count)]
    )
    layers = []
    for index, window in enumerate(parts.windows()):
        name = parts.layer_names[index]
        attention = parts.attention(
            name,
            parts.settings(window, layer_rotary(parts, window)),
            heads=heads[index],
            head_norms=True,
            gated=is_gated(parts, name),
        )
        if kinds[index] == "dense":
            layers.append(parts.layer(name, attention))
        else:
            shared = parts.mlp(f"{name}.mlp.shared_expert", "shared_expert_intermediate_size")
            experts = _experts(parts, f"{name}.mlp")
            layers.append(parts.layer(name, attention, experts=experts, shared=shared))
    return parts.model(layers)


def is_gated(parts: Parts, layer: str) -> bool:
    # transformers builds and saves a gate even under `gating: false`.
    wanted = parts.config.values.get("gating", True) is not False
    return wanted or parts.catalog.has_matrix(f"{layer}.self_attn.g_proj")


def layer_rotary(parts: Parts, window: int | None) -> Rotary:
    return read_rotary(rotary_section(parts.config, window), parts.config, parts.head_dim)


def rotary_section(config: Config, window: int | None) -> Config:
    sliding = window is not None
    kind = "sliding_attention" if sliding else "full_attention"
    tables = config.section("rope_parameters")
    if kind in tables:
        return tables.section(kind)
    if sliding and "swa_rope_parameters" in config:
        return config.section("swa_rope_parameters")
    if "rope_theta" not in tables and "rope_theta" not in config:
        raise tables.fault(f"there are no rotary settings for {kind} layers")
    return flat_section(config)


def _experts(parts: Parts, module: str) -> ExpertsLayout:
    config, count = parts.config, parts.config.count("num_experts")
    routing = Routing(
        top_k=parts.top_k(count),
        score="sigmoid",
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("moe_routed_scaling_factor", 1.0),
        softcap=config.number("moe_router_logit_softcapping", 0.0, zero=True),
    )
    biases = [f"{module}.{place}e_score_correction_bias" for place in ("experts.", "gate.", "")]
    bias = next((name for name in biases if name in parts.catalog), biases[0])
    return ExpertsLayout(
        routing,
        parts.catalog.matrix(f"{module}.gate", count, parts.hidden_size),
        parts.experts(module, count, "moe_intermediate_size"),
        parts.catalog.tensor(bias, count),
    )
