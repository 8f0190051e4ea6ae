"""The little of a quantisation config that the tensors cannot tell, and the kinds that we lack."""

import logging
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from leadout.checkpoints.config import Config
from leadout.errors import UnsupportedTypeError

log = logging.getLogger(__name__)

# How a `qweight` is packed. GPTQ's first convention stores each zero point less one.
Packing = Literal["awq", "gptq", "gptq_v2"]

REORDERED = "reorders the inputs of its groups (desc_act or actorder)"

_AUTO_ROUND = ("auto-round", "auto_round", "intel/auto-round")
_METHODS = ("compressed-tensors", "modelopt", "modelopt_fp4", "modelopt_mixed", "fp8")
# compressed-tensors' names.
_FORMATS = (
    "nvfp4-pack-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mixed-precision",
    "dense",
)
# ModelOpt's others scale a module's inputs, or have codes of their own.
_FOREIGN_ALGORITHM = re.compile("INT[48]|AWQ|W4A8|MXFP4")


class Quantization(NamedTuple):
    # The shapes that one FP8 scale may cover. Shapes alone do not tell, as the last may be short.
    tiles: Sequence[tuple[int, int]] = ()
    packing: Packing | None = None


def is_for_mlx(config: Config) -> bool:
    """Whether mlx-lm quantised it. Only that writes this key."""
    return "group_size" in config.section("quantization")


def read_quantization(config: Config) -> Quantization:
    """It refuses what is not supported."""
    settings = config.section("quantization_config")
    if is_for_mlx(config):  # which may have kept the settings of the checkpoint that it came from
        _require(config.section("quantization"), "mode", "affine", "nvfp4", "mxfp4", "mxfp8")
        return Quantization()
    _require(settings, "quant_method", *_METHODS, "awq", "gptq", *_AUTO_ROUND)
    if (method := settings.text("quant_method", _METHODS[0])) not in _METHODS:
        return Quantization(packing=_packing(settings, method))
    _require(settings, "format", *_FORMATS)
    layers = settings.section("quantized_layers")
    for part in (settings, *map(layers.section, layers.values)):
        if _FOREIGN_ALGORITHM.search(algorithm := part.text("quant_algo", "")):
            raise _unsupported(part, f"quant_algo = {algorithm!r}")
    return Quantization(_tiles(settings))


def _packing(settings: Config, method: str) -> Packing:
    if method == "awq":
        if (version := settings.text("version", "gemm")).lower() != "gemm":
            raise _unsupported(settings, f"AWQ's version = {version!r}")
        return "awq"
    if method in _AUTO_ROUND:
        _require(settings, "data_type", "int")
        # Earlier releases name only the kernel, whose name holds the packing's.
        packed_for = settings.text("packing_format", "") or settings.text("backend", "auto")
        if "awq" in packed_for:
            return "awq"
        is_first = packed_for == "auto" or "gptq" in packed_for.replace("gptqmodel", "")
        return "gptq" if is_first else "gptq_v2"
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    _require(settings, key, "gptq", "gptq_v2")
    _require(settings, "is_marlin_format", False)
    is_grouped = settings.values.get("group_size") != -1
    if (
        settings.flag("desc_act", False)
        and is_grouped
        and not settings.flag("static_groups", False)
    ):
        raise _unsupported(settings, f"a checkpoint that {REORDERED}")
    return "gptq_v2" if settings.text(key, "gptq") == "gptq_v2" else "gptq"


def _tiles(settings: Config) -> list[tuple[int, int]]:
    groups = settings.section("config_groups")
    weights = [groups.section(name).section("weights") for name in groups.values]
    declared = [section.values.get("block_structure") for section in weights]
    return [
        (tile[0], tile[1])
        for tile in (settings.values.get("weight_block_size"), *declared)
        if isinstance(tile, list) and len(tile) == 2
        if all(type(size) is int and size > 0 for size in tile)
    ]


def check_rotation(config: Config) -> None:
    settings = config.section("quantization_config")
    groups = settings.section("transform_config").section("config_groups")
    for name in groups.values:
        for step in groups.section(name).items("apply", dict, []):
            # These two are folded into the stored weights. Others need work at run time.
            Config(step, groups.origin).expect("location", "weight_input", "weight_output")
    if groups.values:
        log.warning("This checkpoint's weights are rotated. It needs a drafter trained on them.")


def _require(settings: Config, key: str, *supported: object) -> None:
    """An absent key is the first one."""
    if (value := settings.values.get(key, supported[0])) not in supported:
        raise _unsupported(settings, f"{key} = {value!r}")


def _unsupported(settings: Config, what: str) -> UnsupportedTypeError:
    return UnsupportedTypeError(
        f"{settings.origin}: {what} is not supported; {UnsupportedTypeError.REMEDY}"
    )
