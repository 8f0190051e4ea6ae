"""DFlash drafters: the generic kind, with Qwen3's layers, and Laguna's. Either may be DFlash2."""

import json
from collections.abc import Mapping
from dataclasses import replace

import torch

from leadout.backends.interface import AttentionSettings
from leadout.checkpoints.config import MAX_LAYERS, Config
from leadout.checkpoints.gguf.settings import DFLASH2_KEYS
from leadout.checkpoints.stored import StoredMatrix
from leadout.models.families.laguna import is_gated, layer_rotary
from leadout.models.layout import ConvolutionLayout, DFlashLayout, ModelLayout, SelectorLayout
from leadout.models.parts import Parts
from leadout.models.rotary import flat_section

MAX_BLOCK_SIZE = 64
# These keys count layer inputs, which is one more than the layer whose output it is.
_INPUT_TAPS = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids")
_SPECULATORS_KIND = "speculators_model_type"
# vLLM's settings that work here at one value alone, and what any other asks for.
_FIXED = {
    "sample_from_anchor": (False, "drafting from the anchor's row"),
    "attention_value_scale": (1, "scaling the attention's values"),
    "is_neox_style": (True, "a rotary that pairs neighbouring channels"),
    "attention_sink_bias": (False, "an attention sink"),
    "add_swa_attention_sink_bias": (False, "an attention sink"),
    "use_aux_hidden_state": (True, "a context that is not fused from tapped layers"),
}
_MOST_CANDIDATES = 256
OTHER_DRAFTER = 'use another drafter, or "method": "ngram" in --speculative-config'


def is_drafter(config: Config) -> bool:
    architectures = config.items("architectures", str, [])
    marked = "dflash_config" in config or _SPECULATORS_KIND in config
    return marked or any("DFlash" in name for name in architectures)


def is_laguna(config: Config) -> bool:
    return config.text("model_type", "qwen3") == "laguna"


def dflash2_sizes(config: Config) -> dict[str, int]:
    """By key. A DFlash drafter has none."""
    settings = own_settings(config)
    named = any("DFlash2" in name for name in config.items("architectures", str, []))
    if not (named or any(key in settings for key in DFLASH2_KEYS)):
        return {}
    limits = {"conv_kernel_size": MAX_BLOCK_SIZE, "selector_top_k": _MOST_CANDIDATES}
    sizes = {key: settings.count(key, most=limits.get(key, 2**16)) for key in DFLASH2_KEYS}
    if (hidden := config.count("hidden_size")) % sizes["conv_group_size"]:
        raise config.fault(f"conv_group_size must divide hidden_size, which is {hidden}")
    return sizes


def plain_config(config: Config) -> Config:
    """The same drafter in the keys that the rest of this module reads."""
    if _SPECULATORS_KIND in config:
        config = _from_speculators(config)
    for level in (config, config.section("dflash_config")):
        for key, (only, meaning) in _FIXED.items():
            if (value := level.values.get(key, only)) != only:
                raise config.fault(
                    f"{key} is {json.dumps(value)}, but {meaning} is not supported; {OTHER_DRAFTER}"
                )
    return _with_logit_scale(_with_window(config))


def _from_speculators(config: Config) -> Config:
    if (kind := config.text(_SPECULATORS_KIND)) != "dflash":
        raise config.fault(
            f"{_SPECULATORS_KIND} is {kind!r}, which is not supported; use a DFlash drafter"
        )
    for key in ("transformer_layer_config", "aux_hidden_state_layer_ids"):
        if key not in config:
            raise config.fault(
                f"a config in the speculators format needs {key}; "
                "restore it from the config.json that came with the drafter's weights"
            )
    values = config.values | config.section("transformer_layer_config").values
    del values[_SPECULATORS_KIND]
    # The layers are Qwen3's, whichever family's config gives their sizes.
    values |= {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}
    values["block_size"] = config.values.get("block_size", 8)
    # It bears on window layers alone, as speculators trains full ones to see the whole block.
    if config.flag("sliding_window_non_causal", True):
        values["causal"] = False
    return Config(values, config.origin)


def _with_window(config: Config) -> Config:
    own, changes = own_settings(config), dict[str, object]()
    if "swa_window_size" in own:
        window = changes["sliding_window"] = own.count("swa_window_size")
        if is_laguna(config) and config.count("sliding_window", window) != window:
            # vLLM reads the second for Laguna's kind, and the first for the generic one.
            raise config.fault("swa_window_size and sliding_window differ; remove the wrong one")
    slides = "sliding_attention" in config.items("layer_types", str, [])
    if own.flag("use_swa", False) and not slides:
        if "swa_window_size" not in own and "sliding_window" not in config:
            raise config.fault("use_swa is true, but no window is given; add swa_window_size")
        layers = config.count("num_hidden_layers", most=MAX_LAYERS)
        # A layer that slides only by this key still sees the whole block.
        changes |= {"layer_types": ["sliding_attention"] * layers}
        changes |= {"causal": own.flag("causal", is_laguna(config))}
    return Config(config.values | changes, config.origin)


def _with_logit_scale(config: Config) -> Config:
    if (scale := config.number("logit_scale", 1.0)) == 1:
        return config
    if own_settings(config).number("output_multiplier", scale) != scale:
        raise config.fault("logit_scale and output_multiplier differ; remove the wrong one")
    return Config(config.values | {"output_multiplier": scale}, config.origin)


def check_kind(config: Config) -> None:
    kinds = " ".join(config.items("architectures", str, []))
    if "DSpark" in kinds or not is_drafter(config):
        raise config.fault(
            f"{kinds or 'this model'} is not supported as a drafter; use DFlash or DFlash2"
        )
    config.expect("model_type", "qwen3", "laguna")
    own_settings(config).expect("final_logit_softcapping", 0)


def check_config(config: Config, target: ModelLayout) -> None:
    """The faults that show without the weights."""
    check_kind(config)
    settings = own_settings(config)
    for key, wanted in [
        ("hidden_size", target.hidden_size),
        ("target_hidden_size", target.hidden_size),
        ("vocab_size", target.vocab_size),
        ("num_target_layers", len(target.layers)),
    ]:
        if (found := settings.count(key, wanted)) != wanted:
            raise config.fault(
                f"the drafter has {key} {found} and the target {wanted}; "
                "use the drafter that was trained for this model"
            )


def describe(parts: Parts, target: ModelLayout | None) -> DFlashLayout:
    """Without a target, the drafter's own config says what that is like."""
    config, catalog, hidden = parts.config, parts.catalog, parts.hidden_size
    settings, laguna = own_settings(config), is_laguna(config)
    vocab_size = target.vocab_size if target else config.count("vocab_size")
    layers = []
    for name, layer in zip(parts.layer_names, layer_settings(parts), strict=True):
        gated = laguna and is_gated(parts, name)
        attention = parts.attention(name, layer, head_norms=True, gated=gated)
        layers.append(parts.layer(name, attention))

    taps = tapped_layers(parts, len(target.layers) if target else None)
    columns = config.count("draft_vocab_size", vocab_size, most=vocab_size)
    reduced = columns < vocab_size or "d2t" in catalog
    own_embedding = catalog.has_matrix("embed_tokens")
    own_head = reduced or catalog.has_matrix("lm_head")
    catalog.discard("t2d")
    sizes = dflash2_sizes(config)
    return DFlashLayout(
        taps=taps,
        tap_norms=[
            parts.norm(f"aux_hidden_norms.{i}") if laguna else None for i in range(len(taps))
        ],
        fuse=catalog.matrix("fc", hidden, len(taps) * hidden),
        context_norm=parts.norm("hidden_norm"),
        normalizes_context=laguna,
        layers=layers,
        final_norm=parts.norm("norm"),
        block_size=block_size(config),
        mask_token=settings.count("mask_token_id", least=0, most=vocab_size - 1),
        embedding_scale=settings.number("input_embedding_scale", 1.0),
        logit_scale=settings.number("output_multiplier", 1.0),
        embedding=catalog.embedding("embed_tokens", vocab_size, hidden) if own_embedding else None,
        head=catalog.matrix("lm_head", columns, hidden) if own_head else None,
        token_offsets=(
            catalog.tensor("d2t", columns, dtypes=(torch.int64, torch.int32)) if reduced else None
        ),
        convolutions=[
            (
                _convolution(parts, f"{name}.attention_conv", sizes),
                _convolution(parts, f"{name}.mlp_conv", sizes),
            )
            for name in (parts.layer_names if sizes else ())
        ],
        selector=_selector(parts, sizes, vocab_size, columns) if sizes else None,
    )


def _convolution(parts: Parts, module: str, sizes: Mapping[str, int]) -> ConvolutionLayout:
    taps, hidden = sizes["conv_kernel_size"], parts.hidden_size
    outputs = 2 * taps * hidden // sizes["conv_group_size"]
    return ConvolutionLayout(
        parts.catalog.tensor(f"{module}.base_kernel", 2, taps, hidden),
        parts.catalog.matrix(f"{module}.kernel_projection", outputs, hidden),
    )


def _selector(
    parts: Parts, sizes: Mapping[str, int], vocab_size: int, columns: int
) -> SelectorLayout:
    catalog, rank = parts.catalog, sizes["selector_rank"]

    def codebook(role: str) -> StoredMatrix:
        """Published files leave out `.weight`, and those that transformers saves have it."""
        if catalog.has_matrix(module := f"candidate_selector.{role}_codebook"):
            return catalog.embedding(module, vocab_size, rank)
        return StoredMatrix(catalog.tensor(module, vocab_size, rank))

    return SelectorLayout(
        candidates=min(sizes["selector_top_k"], columns),
        projection=catalog.matrix("candidate_selector.hidden_projection", rank, parts.hidden_size),
        predecessors=codebook("predecessor"),
        successors=codebook("successor"),
    )


def layer_settings(parts: Parts) -> list[AttentionSettings]:
    config = parts.config
    settings, laguna = own_settings(config), is_laguna(config)
    windows = parts.windows([config.flag("use_sliding_window", laguna)] * len(parts.layer_names))
    return [
        replace(
            parts.settings(window, layer_rotary(parts, window) if laguna else None),
            causal=settings.flag("is_causal", settings.flag("causal", laguna or bool(window))),
        )
        for window in windows
    ]


def block_size(config: Config) -> int:
    return own_settings(config).count("block_size", 16, least=2, most=MAX_BLOCK_SIZE)


def rotary_table(config: Config) -> Config:
    table = flat_section(config)
    return table.section("sliding_attention") if "sliding_attention" in table else table


def rope_theta(config: Config) -> float | None:
    table = rotary_table(config)
    return (table if "rope_theta" in table else config).number("rope_theta", 0, zero=True) or None


def own_settings(config: Config) -> Config:
    """DFlash's own keys stand in `dflash_config` or at the top level."""
    return Config(config.values | config.section("dflash_config").values, config.origin)


def tapped_layers(parts: Parts, target_layers: int | None) -> list[int]:
    settings, layers = own_settings(parts.config), len(parts.layer_names)
    if target_layers is None:
        listed = any(key in settings for key in ("target_layer_ids", *_INPUT_TAPS))
        target_layers = settings.count("num_target_layers", MAX_LAYERS if listed else None)
    for key in _INPUT_TAPS:
        if key in settings:
            default = [index - 1 for index in settings.items(key, int)]
            if settings.items("target_layer_ids", int, default) != default:
                raise settings.fault(f"{key} must be target_layer_ids plus one")
            break
    else:
        spacing = (target_layers - 4) / max(layers - 1, 1)
        evenly = [round(1 + index * spacing) for index in range(layers)]
        default = evenly if layers > 1 else [target_layers // 2]
    taps = settings.items("target_layer_ids", int, default)
    if not taps or not all(0 <= tap < target_layers for tap in taps):
        raise settings.fault(
            f"the drafter taps layers {taps} and the target has {target_layers}; "
            "use the drafter that was trained for this model"
        )
    return taps
