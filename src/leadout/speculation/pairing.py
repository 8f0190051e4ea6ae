"""Which drafter goes with a checkpoint.

A drafter fits one set of target weights. Every Laguna variant's generation config names the BF16
model's drafter, which is the wrong one for all the others.
"""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from leadout.checkpoints import releases
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.hub_cache import known_sha256, snapshot_at
from leadout.checkpoints.quantization import is_for_mlx, read_quantization
from leadout.checkpoints.releases import BF16_DRAFTER, TargetRelease
from leadout.checkpoints.safetensors.affine import StoredAffine
from leadout.models.families.dflash import rope_theta
from leadout.models.families.laguna import rotary_section
from leadout.models.layout import ModelLayout

log = logging.getLogger(__name__)

# A drafter's suffix names the format of its target's experts, and not its own.
_SUFFIXES = {"nvfp4": "-NVFP4", "fp8": "-FP8", "int4": "-INT4"}


class Release(NamedTuple):
    name: str
    # "" where it is not known.
    commit: str = ""

    def __str__(self) -> str:
        return f"{self.name} at revision {self.commit[:8]}" if self.commit else self.name

    def is_at(self, name: str, commit: str) -> bool:
        return self.name == name and bool(self.commit) and commit.startswith(self.commit)


def paired_drafter(
    source: Checkpoint, layout: ModelLayout, generation_config: Mapping[str, Any]
) -> tuple[str, str | None] | None:
    """The name and revision of the checkpoint's own drafter, if it has one."""
    name = named_drafter(generation_config)
    if name is None and "speculative_config" not in generation_config:
        name = _drafter_of_conversion(source, layout)
    if name is None:
        return None
    if name.startswith("poolside/Laguna-") and name.endswith("-DFlash"):
        name += _suffix(layout)
    release = _release(source, layout)
    return name, release.drafter.commit if release and release.drafter.name == name else None


def named_drafter(generation_config: Mapping[str, Any]) -> str | None:
    named = generation_config.get("speculative_config")
    if not isinstance(named, dict) or named.get("method", "dflash") != "dflash":
        return None
    return name if isinstance(name := named.get("model"), str) else None


def published_as(source: Checkpoint) -> Release:
    """A folder of the Hub's cache still tells its repository and commit."""
    if not source.commit and (snapshot := snapshot_at(source.folder.absolute())):
        return Release(*snapshot)
    return Release(source.name, source.commit or "")


def identify_drafter(drafter: Checkpoint) -> Release:
    """A copy of one of Laguna-S's drafters is known under whatever name or commit."""
    published, path = published_as(drafter), drafter.folder / "model.safetensors"
    if not (digest := known_sha256(drafter.folder, path.name)):
        if not path.is_file() or path.stat().st_size != releases.DRAFTER_FILE_BYTES:
            return published
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    same = (known for known in releases.DRAFTERS if digest.startswith(known.digest))
    return next((Release(known.name, known.commit) for known in same), published)


def better_drafter(
    target: Checkpoint, layout: ModelLayout, drafter: Checkpoint, identity: Release | None = None
) -> Release | None:
    """The target's own drafter, if this one is known to be for other weights."""
    if not target.has_original_config or not _is_laguna_s(layout):
        return None
    identity = identity or identify_drafter(drafter)
    if not identity.name.startswith(BF16_DRAFTER):
        return None
    if (release := _release(target, layout)) is None:
        name = BF16_DRAFTER + _suffix(layout)
        return Release(name) if identity.name != name else None
    own = release.drafter
    if known := next((d for d in releases.DRAFTERS if identity.is_at(d.name, d.commit)), None):
        fits = known.digest == own.digest
    else:  # the rotary base tells the rotated release's drafter from the others
        thetas = {rope_theta(drafter.config()), own.rope_theta} - {None}
        fits = identity.name == own.name and len(thetas) < 2
    return None if fits else Release(own.name, own.commit)


def drafter_theta(target: Checkpoint, layout: ModelLayout) -> float | None:
    """The rotary base of the target's own drafter, where that is known."""
    if not _is_laguna_s(layout):
        return None
    if not target.has_original_config:
        return releases.USUAL_ROPE_THETA
    release = _release(target, layout)
    return release.drafter.rope_theta if release else None


def warn_of_bad_pair(target: Checkpoint, layout: ModelLayout, drafter: Checkpoint) -> None:
    if own := better_drafter(target, layout, drafter):
        log.warning(
            "%s was trained for other weights than %s. Its own drafter is %s.", drafter, target, own
        )


def _drafter_of_conversion(source: Checkpoint, layout: ModelLayout) -> str | None:
    """Conversions to MLX, AWQ and GPTQ often lose the generation config that names it."""
    config = source.config()
    if layout.model_type != "laguna" or not (
        is_for_mlx(config) or read_quantization(config).packing
    ):
        return None
    trained = rotary_section(config, None).values.get("original_max_position_embeddings")
    if trained != releases.TRAINED_POSITIONS:
        return None
    return releases.DRAFTERS_BY_SIZE.get((len(layout.layers), layout.hidden_size))


def _is_laguna_s(layout: ModelLayout) -> bool:
    return layout.model_type == "laguna" and len(layout.layers) == 48


def _suffix(layout: ModelLayout) -> str:
    """Affine codes and the MX formats are made from the BF16 weights, and take their drafter."""
    stored = (layer.experts.mlps[0].up for layer in layout.layers if layer.experts)
    names = (each.type_name for each in stored if not isinstance(each, StoredAffine))
    return next((_SUFFIXES[name] for name in names if name in _SUFFIXES), "")


def _release(source: Checkpoint, layout: ModelLayout) -> TargetRelease | None:
    """The release of Laguna-S that this is, or else that its contents are like."""
    published = published_as(source)
    for release in releases.TARGETS:
        if published.is_at(release.name, release.commit):
            return release
    if not source.has_original_config or not _is_laguna_s(layout):
        return None
    drafter = BF16_DRAFTER + _suffix(layout)
    if not (same_format := [each for each in releases.TARGETS if each.drafter.name == drafter]):
        return None
    quantization = source.config().section("quantization_config")
    rotated = bool(quantization.section("transform_config").section("config_groups").values)
    alike = [release for release in same_format if release.rotated == rotated]
    # Its context tells a later release even once its last experts have been quantised.
    return next((each for each in alike if layout.max_positions <= each.positions), alike[-1])
