"""Qwen3 and Qwen3-MoE."""

from leadout.backends.interface import Routing
from leadout.models.layout import ExpertsLayout, ModelLayout
from leadout.models.parts import Parts


def describe(parts: Parts) -> ModelLayout:
    config = parts.config
    mixture = config.text("model_type") == "qwen3_moe"
    first_sliding = 0 if mixture else config.count("max_window_layers", 28, least=0)
    sliding = config.flag("use_sliding_window", False)
    windows = parts.windows([sliding and i >= first_sliding for i in range(len(parts.layer_names))])
    dense, step = config.items("mlp_only_layers", int, []), config.count("decoder_sparse_step", 1)
    layers = []
    for index, (name, window) in enumerate(zip(parts.layer_names, windows, strict=True)):
        attention = parts.attention(name, parts.settings(window), head_norms=True)
        sparse = mixture and index not in dense and (index + 1) % step == 0
        experts = _experts(parts, f"{name}.mlp") if sparse else None
        layers.append(parts.layer(name, attention, experts=experts))
    return parts.model(layers)


def _experts(parts: Parts, module: str) -> ExpertsLayout:
    config = parts.config
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts")
    return ExpertsLayout(
        Routing(
            top_k=parts.top_k(count),
            score="softmax",
            normalize=config.flag("norm_topk_prob", False),
        ),
        parts.catalog.matrix(f"{module}.gate", count, parts.hidden_size),
        parts.experts(module, count, "moe_intermediate_size"),
    )
