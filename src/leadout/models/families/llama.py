"""Llama, and models in its format such as SmolLM2."""

from leadout.models.layout import ModelLayout
from leadout.models.parts import Parts


def describe(parts: Parts) -> ModelLayout:
    settings = parts.settings()
    layers = [parts.layer(name, parts.attention(name, settings)) for name in parts.layer_names]
    return parts.model(layers)
