"""The keys that a drafter's config implies, and how a file departs from them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from leadout.checkpoints.catalog import Catalog
from leadout.checkpoints.config import Config
from leadout.checkpoints.gguf.container import GgufFile
from leadout.checkpoints.gguf.names import SELECTOR
from leadout.checkpoints.gguf.settings import (
    DFLASH2_KEYS,
    LAGUNA_DRAFTER_THETA,
    LAGUNA_DRAFTER_WINDOW,
    MASK_TOKEN,
    USUAL_THETA,
    is_laguna_drafter,
    own_keys,
)
from leadout.checkpoints.gguf.writer import Value, encode
from leadout.models.families import dflash
from leadout.models.families.laguna import rotary_section
from leadout.models.parts import Parts
from leadout.models.rotary import flat_section

_WINDOW, _PATTERN = "dflash.attention.sliding_window", "dflash.attention.sliding_window_pattern"
_CHANNELS, _SCALING = "dflash.rope.dimension_count", "dflash.rope.scaling.type"
_THETA, _KIND = "dflash.rope.freq_base", "dflash.decoder_arch"
_CAUSAL = "dflash.attention.causal"
_ESSENTIAL = (
    "dflash.block_count",
    "dflash.context_length",
    "dflash.embedding_length",
    "dflash.feed_forward_length",
    "dflash.attention.head_count",
    "dflash.attention.layer_norm_rms_epsilon",
    _THETA,
    "dflash.block_size",
    "dflash.target_layers",
    MASK_TOKEN,
)
_FP32_MAX = 3.4e38
_SHOWN_CHARACTERS = 120


@dataclass(frozen=True)
class KeyFault:
    key: str
    # `None` if the key is missing.
    found: Any
    # `None` if only the drafter's config can tell.
    expected: Value | None

    def __str__(self) -> str:
        remedy = "" if self.expected is None else f" and should be {_shown(self.expected)}"
        return f"{self.key} is {_shown(self.found)}{remedy}"

    def mended(self) -> str:
        return f"{self.key} was {_shown(self.found)} and is now {_shown(self.expected)}"


def key_faults(file: GgufFile, config: Config | None = None) -> list[KeyFault]:
    """Without the drafter's own config, it finds only keys that are missing."""
    if file.architecture != "dflash":
        raise file.keys.fault(f"this is not a DFlash drafter, but a {file.architecture!r} model")
    if config is None:
        return _missing(file)
    config = dflash.plain_config(config)
    written = drafter_keys(config)
    _check_shapes(file, config, written)
    implied = _implied(config, written)
    wanted = written | {
        key: implied[key] for key in (implied.keys() - written) & file.values.keys()
    }
    faults = [
        KeyFault(key, file.values.get(key), value)
        for key, value in sorted(wanted.items())
        if not _holds(file, key, value)
    ]
    # llama.cpp's converter leaves out keys that have their default values.
    sound = all(f.found is None and implied.get(f.key) == f.expected for f in faults)
    return [] if sound else faults


def drafter_keys(config: Config) -> dict[str, Value]:
    """For Laguna's kind, these are the keys of poolside's corrected file."""
    dflash.check_kind(config)
    parts, own = _parts(config), dflash.own_settings(config)
    layers, laguna = dflash.layer_settings(parts), dflash.is_laguna(config)
    if len({layer.rotary for layer in layers}) > 1:
        raise config.fault("GGUF cannot give a drafter's layers different rotary settings")
    keys: dict[str, Value] = {_KIND: "laguna"} if laguna else {}
    keys |= {
        "dflash.block_count": len(layers),
        "dflash.context_length": config.count("max_position_embeddings"),
        "dflash.embedding_length": parts.hidden_size,
        "dflash.feed_forward_length": config.count("intermediate_size"),
        "dflash.attention.head_count": parts.heads,
        "dflash.attention.head_count_kv": config.count("num_key_value_heads", parts.heads),
        "dflash.attention.key_length": parts.head_dim,
        "dflash.attention.value_length": parts.head_dim,
        "dflash.attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        "dflash.block_size": dflash.block_size(config),
        # GGUF counts layer inputs.
        "dflash.target_layers": [tap + 1 for tap in dflash.tapped_layers(parts, None)],
        MASK_TOKEN: own.count("mask_token_id", least=0),
        _CHANNELS: 2 * len(layers[0].rotary.frequencies),
    }
    keys |= {f"dflash.{key}": size for key, size in dflash.dflash2_sizes(config).items()}
    section = rotary_section(config, layers[0].window) if laguna else flat_section(config)
    keys |= _rotary_keys(section, config)
    if any(layer.window for layer in layers):
        keys[_WINDOW] = config.count("sliding_window")
        keys[_PATTERN] = [layer.window is not None for layer in layers]
    # `decoder_arch` implies it for Laguna's kind.
    if ("is_causal" in own or "causal" in own) and not (laguna and layers[0].causal):
        keys[_CAUSAL] = layers[0].causal
    scales = {"embedding_scale": "input_embedding_scale", "logit_scale": "output_multiplier"}
    keys |= {f"dflash.{k}": own.number(n) for k, n in scales.items() if own.number(n, 1.0) != 1}
    if any(isinstance(value, float) and value > _FP32_MAX for value in keys.values()):
        raise config.fault("a number is too large for GGUF's FP32")
    return keys


def _parts(config: Config) -> Parts:
    return Parts(config, Catalog(config.origin, {}), root="")


def _rotary_keys(section: Config, config: Config) -> dict[str, Value]:
    section.expect("frequency_divisors", None)
    kind = section.text("rope_type", section.text("type", "default"))
    if kind not in ("default", "linear", "yarn"):
        raise section.fault(f"a drafter with the rotary type {kind!r} cannot be written as GGUF")
    keys: dict[str, Value] = {
        _THETA: section.number("rope_theta", config.number("rope_theta", USUAL_THETA)),
        _SCALING: "none" if kind == "default" else kind,
    }
    scaling: dict[str, Value] = {} if kind == "default" else {"factor": section.number("factor")}
    if kind == "yarn":
        scaling["original_context_length"] = section.count(
            "original_max_position_embeddings", config.count("max_position_embeddings")
        )
        names = {
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
            "attn_factor": "attention_factor",
        }
        scaling |= {f"yarn_{key}": section.number(n) for key, n in names.items() if n in section}
        if not section.flag("truncate", True):
            scaling["yarn_truncate"] = False
    return keys | {f"dflash.rope.scaling.{key}": value for key, value in scaling.items()}


def _implied(config: Config, written: Mapping[str, Value]) -> dict[str, Value]:
    """What a key's absence means."""
    parts = _parts(config)
    implied: dict[str, Value] = {
        _WINDOW: 0,
        "dflash.embedding_scale": 1.0,
        "dflash.logit_scale": 1.0,
        "dflash.attention.key_length": parts.hidden_size // parts.heads,
        "dflash.attention.value_length": parts.hidden_size // parts.heads,
    }
    causal = {layer.causal for layer in dflash.layer_settings(parts)}
    if len(causal) == 1 and _CAUSAL not in written:
        implied[_CAUSAL] = causal.pop()
    if not dflash.is_laguna(config):
        implied |= {_CHANNELS: parts.head_dim, _SCALING: "none", _KIND: "qwen3"}
    return implied


def _holds(file: GgufFile, key: str, value: Value) -> bool:
    """llama.cpp is strict about a single value's type, and takes a count for each layer."""
    found = file.values.get(key)
    if isinstance(found, list):
        per_layer = key.endswith(("head_count", "head_count_kv", "feed_forward_length"))
        return found == value or (per_layer and set(found) == {value})
    return file.encoded.get(key) == encode(value)


def _check_shapes(file: GgufFile, config: Config, keys: Mapping[str, Any]) -> None:
    """Keys from another drafter's config would make the file worse."""
    hidden, taps = keys["dflash.embedding_length"], len(keys["dflash.target_layers"])
    last, head_dim = keys["dflash.block_count"] - 1, keys["dflash.attention.key_length"]
    shapes = {
        "fc": (hidden, taps * hidden),
        "enc.aux_norm": (taps, hidden) if _KIND in keys else None,
        f"blk.{last}.attn_q": (keys["dflash.attention.head_count"] * head_dim, hidden),
        f"blk.{last}.attn_k": (keys["dflash.attention.head_count_kv"] * head_dim, hidden),
        f"blk.{last}.attn_k_norm": (head_dim,),
        f"blk.{last}.ffn_up": (keys["dflash.feed_forward_length"], hidden),
        f"blk.{last + 1}.attn_q": None,
    }
    rank, kernels = keys.get("dflash.selector_rank"), None
    if rank:
        kernels = 2 * keys["dflash.conv_kernel_size"] * hidden // keys["dflash.conv_group_size"]
    shapes["selector_hidden"] = (rank, hidden) if rank else None
    shapes[f"blk.{last}.attn_conv_proj"] = (kernels, hidden) if kernels else None
    for name, shape in shapes.items():
        tensor = file.tensors.get(f"{name}.weight")
        if (found := tensor.shape if tensor else None) != shape:
            raise config.fault(
                f"it implies that {name}.weight is {list(shape) if shape else 'absent'}, and in "
                f"{file.path} it is {list(found) if found else 'absent'}; "
                "give the config.json that belongs to these weights"
            )


def _missing(file: GgufFile) -> list[KeyFault]:
    needed: dict[str, Value | None] = dict.fromkeys(_ESSENTIAL)
    if SELECTOR in file.tensors:
        needed |= dict.fromkeys(f"dflash.{key}" for key in DFLASH2_KEYS)
    if is_laguna_drafter(file):
        keys = own_keys(file)
        layers = sum(name.endswith(".attn_q.weight") for name in file.tensors)
        norm = file.tensors.get("blk.0.attn_k_norm.weight")
        needed |= {
            _KIND: "laguna",
            _WINDOW: LAGUNA_DRAFTER_WINDOW,
            _PATTERN: [True] * layers or None,
            _THETA: LAGUNA_DRAFTER_THETA,
            _CHANNELS: norm.shape[0] if norm else None,
            _SCALING: None if keys.number("rope.scaling.factor", 1, zero=True) > 1 else "none",
        }
    elif file.values.get(_WINDOW) or _PATTERN in file.values:
        needed |= {_WINDOW: None, _PATTERN: None}
    return [KeyFault(k, None, value) for k, value in sorted(needed.items()) if k not in file.values]


def _shown(value: object) -> str:
    text = "missing" if value is None else json.dumps(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
