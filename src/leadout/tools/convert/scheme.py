"""The `quantization_config` of the result.

Leadout goes by the tensors, but vLLM goes by this alone: a module is quantised if no entry of
`ignore` matches it and a group's target does, where names and patterns outrank classes. Whatever
is still true in the source's config stays as it was written.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

from leadout.checkpoints.config import Config
from leadout.checkpoints.quantization import is_for_mlx
from leadout.tools.convert.patterns import patterns_for

ExportFormat = Literal["nvfp4", "fp8"]
# Modules, as a set that keeps its order.
_Names = dict[str, None]

_METHOD = "compressed-tensors"
_LINEAR = "Linear"
_STATIC_FLOAT = {"type": "float", "symmetric": True, "dynamic": False}
_NVFP4 = _STATIC_FLOAT | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_FP8 = _STATIC_FLOAT | {"num_bits": 8}


def _scheme(format: ExportFormat, input_scales: bool) -> dict[str, Any]:
    if format == "fp8":
        # vLLM has no weight-only FP8 experts. These activations need no stored scale.
        return {
            "format": "float-quantized",
            "weights": _FP8 | {"strategy": "channel"},
            "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
        }
    scaled = _NVFP4 | {"scale_dtype": "torch.float8_e4m3fn"}
    return {
        "format": "nvfp4-pack-quantized",
        "weights": scaled,
        "input_activations": scaled | {"dynamic": "local"} if input_scales else None,
    }


def check_extensible(config: Config) -> None:
    old = config.section("quantization_config")
    method = "MLX" if is_for_mlx(config) else old.text("quant_method", "an unnamed method")
    if method != _METHOD and (old.values or method == "MLX"):
        raise old.fault(
            f"this checkpoint was quantised by {method}, which cannot be mixed with {_METHOD}; "
            "start from the unquantised model"
        )


def quantization_config(
    old: Config,
    modules: Mapping[str, bool],
    converted: Iterable[str],
    format: ExportFormat,
    *,
    input_scales: bool,
    cache_scales: bool,
) -> dict[str, Any]:
    """`modules` says of each linear module whether the source has it quantised."""
    new = dict.fromkeys(converted)
    kept = {name: None for name, quantized in modules.items() if quantized}
    floating = {name: None for name in modules if name not in kept and name not in new}
    if kept and not old.section("config_groups").values:
        raise old.fault(f"{min(kept)} is quantised, but no config group describes it")
    groups = _groups(old, kept, new, _scheme(format, input_scales))
    formats = {group["format"] for group in groups.values()} or {"dense"}
    updated = {
        "quant_method": _METHOD,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": _ignore(old, kept | new, floating),
    }
    if cache_scales:
        updated["kv_cache_scheme"] = old.values.get(
            "kv_cache_scheme", _FP8 | {"strategy": "tensor"}
        )
    return updated


def _groups(
    old: Config, kept: _Names, converted: _Names, scheme: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    stored, groups, covered = old.section("config_groups"), {}, not converted
    for name in stored.values if kept else ():
        group = stored.section(name)
        targets = group.items("targets", str)
        claimed = _matched(old, targets, converted)
        if not covered and len(claimed) == len(converted) and _same_scheme(group, scheme):
            covered = True
        elif claimed:
            stale = [t for t in targets if t != _LINEAR and _matched(old, [t], converted)]
            still = _matched(old, stale, kept)
            targets = [target for target in targets if target not in stale] + patterns_for(still)
        if targets:
            format = group.values.get("format") or old.text("format")
            groups[name] = stored.values[name] | {"format": format, "targets": targets}
    if not covered:
        name = next(f"group_{n}" for n in range(len(groups) + 1) if f"group_{n}" not in groups)
        groups[name] = {"targets": patterns_for(converted), **scheme}
    return groups


def _same_scheme(group: Config, scheme: Mapping[str, Any]) -> bool:
    return all(
        group.section(part).values.get(key) == (scheme[part] or {}).get(key)
        for part in ("weights", "input_activations")
        for key in ("type", "num_bits", "strategy", "group_size")
    )


def _ignore(old: Config, quantized: _Names, floating: _Names) -> list[str]:
    # Some lists name a layer's experts as a whole.
    names = quantized | {name.rpartition(".experts.")[0] + ".experts": None for name in quantized}
    entries = [entry for entry in old.items("ignore", str, []) if not _matched(old, [entry], names)]
    ignored = set(_matched(old, entries, floating))
    return entries + patterns_for(name for name in floating if name not in ignored)


def _matched(config: Config, entries: Collection[str], modules: _Names) -> list[str]:
    if _LINEAR in entries:
        return list(modules)
    try:
        patterns = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
    except re.error as error:
        raise config.fault(f"the pattern {error.pattern!r} is invalid: {error}") from None
    # A list can spell out thousands of modules, so an entry must not cost a pass over them all.
    if not patterns:
        return [entry for entry in dict.fromkeys(entries) if entry in modules]
    plain = set(entries)
    return [name for name in modules if name in plain or any(p.match(name) for p in patterns)]
