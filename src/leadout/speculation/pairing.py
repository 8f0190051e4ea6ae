"""Which drafter goes with a checkpoint.

A drafter fits one set of target weights. Every Laguna variant's generation config names the BF16
model's drafter, which is the wrong one for all the others.
"""

import logging
from collections.abc import Mapping
from typing import Any

from leadout.checkpoints.config import Config
from leadout.checkpoints.source import Source
from leadout.models.layout import ModelLayout

log = logging.getLogger(__name__)

_TARGET = "poolside/Laguna-S-2.1-NVFP4"
_DRAFTER = "poolside/Laguna-S-2.1-DFlash-NVFP4"
_ROTATED, _JULY, _AUGUST = "b482b5d5", "07614121", "f8fdfcdc"
_DRAFTER_COMMITS = {_ROTATED: "72379475", _JULY: "4cdcc6e9", _AUGUST: "b3b5921a"}


def paired_drafter(
    source: Source, layout: ModelLayout, generation_config: Mapping[str, Any]
) -> tuple[str, str | None] | None:
    """The name and revision of the checkpoint's own drafter, if it names one."""
    named = generation_config.get("speculative_config")
    if not isinstance(named, dict) or named.get("method", "dflash") != "dflash":
        return None
    if not isinstance(name := named.get("model"), str):
        return None
    quantized = any(layer.experts and layer.experts.mlps[0].up.is_nvfp4 for layer in layout.layers)
    if quantized and name.startswith("poolside/Laguna-") and name.endswith("-DFlash"):
        name += "-NVFP4"
    return name, _DRAFTER_COMMITS.get(_release(source, layout)) if name == _DRAFTER else None


def warn_of_bad_pair(target: Source, layout: ModelLayout, drafter: Source) -> None:
    release, commit = _release(target, layout), (drafter.commit or "")[:8]
    if release not in _DRAFTER_COMMITS or not drafter.name.startswith(
        "poolside/Laguna-S-2.1-DFlash"
    ):
        return
    # The later two releases share their drafter's weights.
    mixed = (release == _ROTATED) != (commit == _DRAFTER_COMMITS[_ROTATED])
    if drafter.name != _DRAFTER or mixed:
        log.warning(
            "%s was trained for other weights than %s. Its own drafter is %s at revision %s.",
            drafter,
            target,
            _DRAFTER,
            _DRAFTER_COMMITS[release],
        )


def _release(source: Source, layout: ModelLayout) -> str:
    """The commit of Laguna-S in NVFP4 that this is. A folder is known by what it holds."""
    if source.name == _TARGET and source.commit:
        return source.commit[:8]
    quantized = [layer.experts.mlps[0].up.is_nvfp4 for layer in layout.layers if layer.experts]
    if layout.model_type != "laguna" or len(layout.layers) != 48 or not any(quantized):
        return ""
    quantization = Config.load(source.folder).section("quantization_config")
    if quantization.section("transform_config").section("config_groups").values:
        return _ROTATED
    return _JULY if all(quantized) else _AUGUST
