"""IBM's GraniteMoe: experts that may be stacked, and a multiplier on nearly everything."""

from dataclasses import replace

from leadout.backends.interface import Routing
from leadout.models.layout import ExpertsLayout, MlpLayout, ModelLayout
from leadout.models.parts import Parts, unstacked


def describe(parts: Parts) -> ModelLayout:
    config = parts.config
    settings = replace(parts.settings(), score_scale=config.number("attention_multiplier", 1.0))
    layers = [
        parts.layer(
            name,
            parts.attention(name, settings),
            experts=_experts(parts, f"{name}.block_sparse_moe"),
        )
        for name in parts.layer_names
    ]
    return replace(
        parts.model(layers),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def _experts(parts: Parts, module: str) -> ExpertsLayout:
    count = parts.config.count("num_local_experts")
    if parts.catalog.has_matrix(f"{module}.input_linear"):
        mlps = _stacked(parts, module, count)
    else:
        mlps = parts.experts(module, count, "intermediate_size")
    routing = Routing(top_k=parts.top_k(count), score="softmax", normalize=True)
    router = parts.catalog.matrix(f"{module}.router.layer", count, parts.hidden_size)
    return ExpertsLayout(routing, router, mlps)


def _stacked(parts: Parts, module: str, count: int) -> list[MlpLayout]:
    hidden, width = parts.hidden_size, parts.config.count("intermediate_size")
    inward = parts.catalog.matrix(f"{module}.input_linear", count, 2 * width, hidden)
    outward = parts.catalog.matrix(f"{module}.output_linear", count, hidden, width)
    return unstacked(inward, outward, count)
