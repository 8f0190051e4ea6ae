"""How a checkpoint's modules are stored, and how its config says that they are.

Leadout goes by the tensors. vLLM and transformers go by the config.
"""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.config import Config
from leadout.checkpoints.files import read_json
from leadout.checkpoints.quantization import is_for_mlx
from leadout.checkpoints.tensors import StoredTensor

_KINDS = {
    torch.uint8: "NVFP4",
    torch.float8_e4m3fn: "FP8",
    torch.int32: "integers",
    torch.uint32: "MLX",
}
# Routers and embeddings have matrices too, and no engine takes them for `Linear`.
_LINEAR = re.compile(r"(_proj|\.in_proj_\w+|\.w[1-3]|^lm_head)$")
_EXPERT = re.compile(r"(?<=\.experts)\.\d+\.\w+$")


class Scheme(NamedTuple):
    # A value of `_KINDS`, or `None` for one that is not compared.
    kind: str | None
    # Whether each module needs a calibrated scale for its input.
    static_inputs: bool = False


_ALGORITHMS = {
    "NVFP4": Scheme("NVFP4", static_inputs=True),
    "W4A16_NVFP4": Scheme("NVFP4"),
    "FP8": Scheme("FP8", static_inputs=True),
}


class Declared(NamedTuple):
    """`scheme` gives `None` for a module that the config leaves unquantised."""

    scheme: Callable[[str], Scheme | None]
    # Where exceptions are listed, and whether an entry there may be a regular expression.
    list_name: str
    takes_regex: bool
    # Whether that list has the quantised modules instead.
    lists_targets: bool = False


def stored_kinds(tensors: Mapping[str, StoredTensor]) -> dict[str, str | None]:
    """For each module with a matrix, how it is quantised."""
    kinds: dict[str, str | None] = {}
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        is_matrix = len(tensor.shape) == 2 or tensor.dtype == torch.uint32  # MLX stacks experts
        if last in ("weight", "weight_packed", "qweight") and is_matrix:
            other = None if tensor.dtype.is_floating_point else "integers"
            kinds[module] = _KINDS.get(tensor.dtype, other) or kinds.get(module)
    return kinds


def quantization_settings(source: Checkpoint, config: Config) -> Config:
    """MLX keeps them under a key of its own, and ModelOpt in a file."""
    if is_for_mlx(config):
        return config.section("quantization")
    if (settings := config.section("quantization_config")).values:
        return settings
    path = source.folder / "hf_quant_config.json"
    return Config(read_json(path, optional=True), str(path)).section("quantization")


def declared(settings: Config) -> Declared | None:
    """`None` for a method whose rules are not known here."""
    method = settings.text("quant_method", "modelopt" if "quant_algo" in settings else "")
    if method == "compressed-tensors":
        return Declared(_compressed_tensors(settings), "ignore", True)
    if method.startswith("modelopt") and "quantized_layers" in settings:
        return Declared(
            _mixed(settings.section("quantized_layers")), "quantized_layers", False, True
        )
    if method.startswith("modelopt"):
        key = "exclude_modules" if "exclude_modules" in settings else "ignore"
        return Declared(_all_but(settings.items(key, str, []), _modelopt(settings)), key, False)
    if method == "fp8":
        key = "ignored_layers" if "ignored_layers" in settings else "modules_to_not_convert"
        scheme = Scheme("FP8", settings.text("activation_scheme", "dynamic") == "static")
        return Declared(_all_but([*settings.items(key, str, []), "lm_head"], scheme), key, False)
    return None


def _modelopt(settings: Config) -> Scheme:
    return _ALGORITHMS.get(settings.text("quant_algo", "NVFP4"), Scheme(None))


def _mixed(layers: Config) -> Callable[[str], Scheme | None]:
    """ModelOpt's `MIXED_PRECISION` lists each module, but a layer's experts as one."""
    schemes = {name: _modelopt(layers.section(name)) for name in layers.values}
    return lambda module: schemes.get(module) or schemes.get(_EXPERT.sub("", module))


def _all_but(exceptions: Sequence[str], scheme: Scheme) -> Callable[[str], Scheme | None]:
    """An exception is a module, a parent of modules, or a pattern with `*`."""
    spelled = [fnmatch.translate(name + tail) for name in exceptions for tail in ("", ".*")]
    excepted = re.compile("|".join(spelled) or "(?!)")
    return lambda module: scheme if _LINEAR.search(module) and not excepted.match(module) else None


def _compressed_tensors(settings: Config) -> Callable[[str], Scheme | None]:
    """`ignore` wins. Of the targets, a name goes before a pattern, and that before a class."""
    groups, targets = settings.section("config_groups"), dict[str, Scheme]()
    for group in map(groups.section, groups.values):
        weights, inputs = group.section("weights").values, group.section("input_activations").values
        kind = {4: "NVFP4", 8: "FP8"}.get(group.section("weights").count("num_bits", 8))
        scheme = Scheme(
            kind if weights.get("type") == "float" else "integers",
            bool(inputs) and inputs.get("dynamic") is not True,
        )
        targets |= dict.fromkeys(group.items("targets", str, []) if weights else (), scheme)
    ignored = _matcher(settings, settings.items("ignore", str, []))
    targeted = _matcher(settings, list(targets))
    return lambda module: None if ignored(module) else targets.get(targeted(module) or "")


def _matcher(settings: Config, entries: Sequence[str]) -> Callable[[str], str | None]:
    """A function that gives the entry which a module matches."""
    names, patterns = set(entries), []
    for entry in sorted(entry for entry in names if entry.startswith("re:")):
        try:
            patterns.append((entry, re.compile(entry.removeprefix("re:"))))
        except (re.error, RecursionError, OverflowError) as error:
            raise settings.fault(f"{entry!r} is not a regular expression: {error}") from None

    def match(module: str) -> str | None:
        if module in names:
            return module
        by_class = "Linear" if "Linear" in names and _LINEAR.search(module) else None
        return next((entry for entry, pattern in patterns if pattern.match(module)), by_class)

    return match
