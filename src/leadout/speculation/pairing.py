"""Which drafter goes with a checkpoint.

A drafter fits one set of target weights. Every Laguna variant's generation config names the BF16
model's drafter, which is the wrong one for all the others.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from leadout.checkpoints.source import Source
from leadout.models.layout import ModelLayout

log = logging.getLogger(__name__)

_TARGET = "poolside/Laguna-S-2.1-NVFP4"
_BF16_DRAFTER = "poolside/Laguna-S-2.1-DFlash"
_DRAFTER = f"{_BF16_DRAFTER}-NVFP4"
_ROTATED, _JULY, _AUGUST = "b482b5d5", "07614121", "f8fdfcdc"
_DRAFTER_COMMITS = {_ROTATED: "72379475", _JULY: "4cdcc6e9", _AUGUST: "b3b5921a"}
# A drafter's suffix names the format of its target's experts, and not its own.
_SUFFIXES = {"nvfp4": "-NVFP4", "fp8": "-FP8", "int4": "-INT4"}


class Release(NamedTuple):
    name: str
    # Its first 8 digits, or "" where they are not known.
    commit: str = ""

    def __str__(self) -> str:
        return f"{self.name} at revision {self.commit}" if self.commit else self.name


# Laguna-S's published drafters, by the start of the SHA-256 of their one file of weights.
DRAFTER_FILE_BYTES = 2_229_962_896
DRAFTERS_BY_DIGEST = {
    "f24f0878": Release(_BF16_DRAFTER, "b0486d1"),
    "af206f7d": Release(_DRAFTER, _DRAFTER_COMMITS[_ROTATED]),
    "9616083d": Release(_DRAFTER, _DRAFTER_COMMITS[_JULY]),
    "0850e39b": Release(f"{_BF16_DRAFTER}-INT4", "5e07c246"),
}


def paired_drafter(
    source: Source, layout: ModelLayout, generation_config: Mapping[str, Any]
) -> tuple[str, str | None] | None:
    """The name and revision of the checkpoint's own drafter, if it names one."""
    if (name := named_drafter(generation_config)) is None:
        return None
    if name.startswith("poolside/Laguna-") and name.endswith("-DFlash"):
        name += _suffix(layout)
    return name, _DRAFTER_COMMITS.get(_release(source, layout)) if name == _DRAFTER else None


def named_drafter(generation_config: Mapping[str, Any]) -> str | None:
    named = generation_config.get("speculative_config")
    if not isinstance(named, dict) or named.get("method", "dflash") != "dflash":
        return None
    return name if isinstance(name := named.get("model"), str) else None


def published_as(source: Source) -> Release:
    """A folder of the Hub's cache still tells its repository and commit."""
    repository, snapshots, commit = ("", "", "", *source.folder.absolute().parts)[-3:]
    if not source.commit and snapshots == "snapshots" and repository.startswith("models--"):
        return Release(repository.removeprefix("models--").replace("--", "/"), commit[:8])
    return Release(source.name, (source.commit or "")[:8])


def better_drafter(target: Source, layout: ModelLayout, drafter: Release) -> Release | None:
    """The target's own drafter, if this one is known to be for other weights."""
    # A GGUF file does not tell which release it was made from.
    if target.is_gguf or not _is_laguna_s(layout) or not drafter.name.startswith(_BF16_DRAFTER):
        return None
    own = Release(_BF16_DRAFTER + _suffix(layout))
    if (release := _release(target, layout)) not in _DRAFTER_COMMITS:
        return own if drafter.name != own.name else None
    # The later two releases share their drafter's weights.
    mixed = (release == _ROTATED) != (drafter.commit == _DRAFTER_COMMITS[_ROTATED])
    wrong = drafter.name != own.name or (mixed and bool(drafter.commit))
    return Release(own.name, _DRAFTER_COMMITS[release]) if wrong else None


def drafter_theta(target: Source, layout: ModelLayout) -> float | None:
    """The rotary base of the target's own drafter, where that is known."""
    if not _is_laguna_s(layout) or not ((release := _release(target, layout)) or target.is_gguf):
        return None
    return 10_000.0 if release == _ROTATED else 500_000.0


def warn_of_bad_pair(target: Source, layout: ModelLayout, drafter: Source) -> None:
    if own := better_drafter(target, layout, published_as(drafter)):
        log.warning(
            "%s was trained for other weights than %s. Its own drafter is %s.", drafter, target, own
        )


def _is_laguna_s(layout: ModelLayout) -> bool:
    return layout.model_type == "laguna" and len(layout.layers) == 48


def _suffix(layout: ModelLayout) -> str:
    codings = (layer.experts.mlps[0].up.coding for layer in layout.layers if layer.experts)
    return next((_SUFFIXES[coding] for coding in codings if coding in _SUFFIXES), "")


def _release(source: Source, layout: ModelLayout) -> str:
    """The commit of Laguna-S in NVFP4 that this is. A folder is known by what it holds."""
    name, commit = published_as(source)
    if name == _TARGET and commit in _DRAFTER_COMMITS:
        return commit
    if source.is_gguf or not _is_laguna_s(layout) or _suffix(layout) != "-NVFP4":
        return ""
    quantization = source.config().section("quantization_config")
    if quantization.section("transform_config").section("config_groups").values:
        return _ROTATED
    if name == _TARGET:  # a later commit, which may have a later drafter
        return ""
    # Its context tells the later release even once its last experts have been quantised.
    return _AUGUST if layout.max_positions > 262144 else _JULY
