"""Whether a target's window and rotary settings fit its context."""

import math

from leadout.checkpoints.config import Config
from leadout.checkpoints.quantization import is_for_mlx
from leadout.tools.doctor.findings import Chart

# Configs round these factors to a few digits.
_TOLERANCE = 0.01


def check_window(config: Config, chart: Chart) -> None:
    """Laguna's window layers are those with more heads, and have never seen a longer context."""
    heads = config.items("num_attention_heads_per_layer", int, [])
    slides = "sliding_attention" in config.items("layer_types", str, [])
    expected = slides or (config.text("model_type", "") == "laguna" and len(set(heads)) > 1)
    if expected and not (slides and config.count("sliding_window", 0, least=0)):
        chart.fault(
            "window",
            "the model has window layers, but no window is set for them",
            "restore sliding_window and layer_types (in GGUF, attention.sliding_window) from the "
            "original config",
        )


def check_rotary(config: Config, chart: Chart) -> None:
    table = config.section("rope_parameters" if "rope_parameters" in config else "rope_scaling")
    table = table.section("full_attention") if "full_attention" in table else table
    if table.text("rope_type", table.text("type", "default")) != "yarn":
        return
    factor, positions = table.number("factor"), config.count("max_position_embeddings")
    reach = int(factor * table.count("original_max_position_embeddings", positions))
    if positions > reach * (1 + _TOLERANCE):
        chart.warn(
            "rotary",
            f"the context is {positions:,} tokens, but a YaRN factor of {factor:g} reaches only "
            f"{reach:,}, beyond which the output decays",
            f"use --max-model-len {reach}, or a revision that was made for the longer context",
        )
    usual = 1 + 0.1 * math.log(max(factor, 1))
    stated = usual if is_for_mlx(config) else table.number("attention_factor", usual)
    # Other families choose their own.
    if config.text("model_type", "") == "laguna" and abs(stated / usual - 1) > _TOLERANCE:
        chart.warn(
            "rotary",
            f"attention_factor is {stated:.4f}, where Laguna has {usual:.4f} for a YaRN factor of "
            f"{factor:g}; engines obey it, and so run a different model",
            f"set attention_factor to {usual!r}, or remove it",
        )
