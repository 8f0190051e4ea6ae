"""Examining a drafter beside its target. A wrong one changes no output, and only costs speed."""

import shlex

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.config import Config
from leadout.errors import CheckpointError
from leadout.models.describe import describe_drafter, drafter_config
from leadout.models.families.dflash import is_drafter, rope_theta, rotary_table
from leadout.models.layout import ModelLayout
from leadout.speculation import pairing
from leadout.speculation.fingerprint import mismatch
from leadout.tools.doctor.findings import Chart
from leadout.tools.doctor.gguf_keys import check_drafter_keys
from leadout.tools.doctor.target import (
    LAYOUT_FAULTS,
    RESTORE,
    Target,
    examine_config,
    examine_weights,
)

_OWN_DRAFTER = "use the drafter that was trained for this model"
_ORIGINAL = (
    "restore it from the config.json that came with the drafter's weights "
    "(for GGUF, with `leadout gguf repair IN OUT --config CONFIG.json`)"
)
# These count layer inputs, which is one more than the layer whose output it is.
_INPUT_TAPS = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids")
_SETTING_FAULTS = ("drafter_shape", "vocabulary", "taps", "rotary", "config")


def examine_drafter(source: Checkpoint, target: Target, chart: Chart) -> None:
    config, goes_on = examine_config(source, check_drafter_keys, chart)
    if not goes_on:
        return
    tensors = examine_weights(source, config, chart)
    if config is None:
        return
    with chart.checking("config", RESTORE):
        if not is_drafter(config):
            chart.fault("unsupported", "this is not a DFlash drafter", _OWN_DRAFTER)
            return
    with chart.checking("unsupported", RESTORE):
        config = drafter_config(source)
    if chart.has("unsupported"):
        return
    for check in (_check_shape, _check_mask, _check_taps, _check_window, _check_rotary):
        with chart.checking("config", RESTORE):
            # DFlash's own keys stand in `dflash_config` or at the top level.
            settings = Config(config.values | config.section("dflash_config").values, config.origin)
            check(settings, target, chart)
    if target.layout:
        with chart.checking("config", RESTORE):
            _check_pair(source, config, target.source, target.layout, chart)
        _check_fingerprint(source, config, target.source, target.layout, chart)
    if tensors is None or not target.layout or chart.has(*LAYOUT_FAULTS, *_SETTING_FAULTS):
        chart.notes.append("The tensors' names and shapes were not compared with the config.")
    else:
        with chart.checking("layout", "use a config and weights of one revision"):
            describe_drafter(source, target.layout, tensors)


def _check_shape(settings: Config, target: Target, chart: Chart) -> None:
    if not (theirs := target.config):
        return
    for code, key, wanted in (
        ("drafter_shape", "hidden_size", theirs.count("hidden_size")),
        ("drafter_shape", "num_target_layers", theirs.count("num_hidden_layers")),
        ("vocabulary", "vocab_size", theirs.count("vocab_size")),
    ):
        if (found := settings.count(key, wanted)) != wanted:
            chart.fault(code, f"it has {key} {found:,}, and the model {wanted:,}", _OWN_DRAFTER)
    positions = theirs.count("max_position_embeddings")
    if (own := settings.count("max_position_embeddings", positions)) < positions:
        chart.warn(
            "drafter_context",
            f"it has {own:,} positions and the model {positions:,}; other engines may stop "
            "drafting there",
            f"use the drafter's revision that goes with this model, or --max-model-len {own}",
        )


def _check_mask(settings: Config, target: Target, chart: Chart) -> None:
    mask = settings.count("mask_token_id", least=0)
    if target.config and mask >= (size := target.config.count("vocab_size")):
        problem = f"its mask token {mask:,} lies outside the model's {size:,} tokens"
        chart.fault("vocabulary", problem, _OWN_DRAFTER)
    elif target.tokenizer and _is_laguna(settings):
        named = target.source.tokenizer_config().get("mask_token")
        wanted = target.tokenizer.token_id(named) if isinstance(named, str) else None
        if wanted not in (None, mask):
            problem = f"its mask token is {mask}, but the model's {named} is {wanted}"
            chart.fault("vocabulary", problem, _ORIGINAL)


def _check_taps(settings: Config, target: Target, chart: Chart) -> None:
    lists = {
        key: [tap - (key in _INPUT_TAPS) for tap in settings.items(key, int)]
        for key in ("target_layer_ids", *_INPUT_TAPS)
        if key in settings
    }
    if len({tuple(taps) for taps in lists.values()}) > 1:
        chart.fault(
            "taps",
            f"{' and '.join(lists)} name different layers, and engines differ in which they read",
            "make each entry of the second one more than that of target_layer_ids",
        )
    layers = target.config.count("num_hidden_layers") if target.config else None
    for taps in lists.values():
        if layers and not all(0 <= tap < layers for tap in taps):
            problem = f"it taps the outputs of layers {taps}, but the model has 0 to {layers - 1}"
            chart.fault("taps", problem, _OWN_DRAFTER)
            return


def _check_window(settings: Config, target: Target, chart: Chart) -> None:
    kinds = settings.items("layer_types", str, [])
    window = settings.count("sliding_window", 0, least=0)
    theirs = target.config.count("sliding_window", 0, least=0) if target.config else 0
    decay = "so its acceptance collapses as the context grows"
    if not window and (_is_laguna(settings) or "sliding_attention" in kinds):
        chart.fault("window", f"it has no sliding_window, {decay}", _ORIGINAL)
    elif _is_laguna(settings) and "full_attention" in kinds:
        problem = f"layer_types gives it full layers, where all were trained to slide, {decay}"
        chart.fault("window", problem, _ORIGINAL)
    elif set(settings.items("sliding_windows", int, [])) - {window}:
        problem = "sliding_window and sliding_windows differ, and engines differ in which they read"
        chart.fault("window", problem, _ORIGINAL)
    elif _is_laguna(settings) and 0 < theirs < window and not chart.has("gguf_keys"):
        problem = f"its window is {window:,}, where Laguna's drafters have the model's {theirs}"
        chart.warn("window", problem, _ORIGINAL)


def _check_rotary(settings: Config, target: Target, chart: Chart) -> None:
    table = rotary_table(settings)
    if "rope_theta" not in table and "rope_theta" not in settings:
        problem = "it has no rope_theta, so each engine takes a default of its own"
        chart.fault("rotary", problem, _ORIGINAL)
    elif len({part.number("rope_theta") for part in (table, settings) if "rope_theta" in part}) > 1:
        problem = "it has two values of rope_theta, and engines differ in which they read"
        chart.fault("rotary", problem, _ORIGINAL)
    scaled = table.text("rope_type", table.text("type", "default")) != "default"
    share = table.number("partial_rotary_factor", settings.number("partial_rotary_factor", 1))
    if _is_laguna(settings) and (scaled or share != 1):
        chart.fault(
            "rotary",
            "it has the model's kind of rotary, where Laguna's drafters turn all channels unscaled",
            _ORIGINAL,
        )


def _check_pair(
    source: Checkpoint, config: Config, target: Checkpoint, layout: ModelLayout, chart: Chart
) -> None:
    theta, wanted = rope_theta(config), pairing.drafter_theta(target, layout)
    release = pairing.identify_drafter(source)
    if own := pairing.better_drafter(target, layout, source, release):
        problem = f"it is {release}, which was trained for other weights than this model's"
        chart.fault("bad_pair", problem, f"use {own}")
    elif _is_laguna(config) and theta and wanted and theta != wanted:
        chart.fault(
            "rotary",
            f"its rope_theta is {theta:,.0f}, where this model's drafter has {wanted:,.0f}; it is "
            "another revision, or its config was changed",
            "download the drafter's revision that goes with this model (docs/laguna.md)",
        )


def _check_fingerprint(
    source: Checkpoint, config: Config, target: Checkpoint, layout: ModelLayout, chart: Chart
) -> None:
    try:
        how = mismatch(config.values, layout)
    except CheckpointError:
        chart.notes.append(
            "Its fingerprint of the model was not compared, as the model's weights are not "
            "downloaded or cannot be read."
        )
        return
    if how:
        command = ["leadout", "train-drafter", target.name, "OUT", "--from", source.name]
        problem = f"it was trained for other weights than this model's: {how}"
        chart.fault("bad_pair", problem, f"adapt it with `{shlex.join(command)}`")


def _is_laguna(settings: Config) -> bool:
    return settings.text("model_type", "") == "laguna"
