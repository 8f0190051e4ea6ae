"""The GGUF files of a repository: on the Hub, or in its cache while the Hub is out of reach."""

import logging
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from leadout.checkpoints.gguf.choice import Variant, matching, variants
from leadout.checkpoints.hub import file_sizes
from leadout.checkpoints.hub_cache import CachedRepository
from leadout.errors import CheckpointError

log = logging.getLogger(__name__)


class Listing(NamedTuple):
    # Named by its commit. It may not exist yet.
    snapshot: Path
    variants: list[Variant]
    has_safetensors: bool


def list_repository(repository: str, revision: str | None, choice: str, drafter: bool) -> Listing:
    """Of the cached commits, only one that holds all of `choice` can stand in for the Hub."""
    try:
        return _listing(*file_sizes(repository, revision))
    except CheckpointError as error:
        cache = CachedRepository(repository, holding="**/*.gguf")
        cached = [_listing(folder, _cached_sizes(folder)) for folder in cache.snapshots]
        usable = [each for each in cached if matching(each.variants, choice, drafter=drafter)]
        named = [each for each in usable if each.snapshot in cache.named(revision)]
        # A mere plan moves `main` ahead of the weights.
        found = named or (usable if revision is None else [])
        if not usable:
            raise
        if len(found) != 1:
            commits = ", ".join(each.snapshot.name for each in found or usable)
            raise CheckpointError(
                f"{error}. The cache holds {commits}; give the one that you want as the revision"
            ) from None
        if not (named and constants.HF_HUB_OFFLINE):
            log.warning("Using the cached commit %s; %s.", found[0].snapshot.name, error)
        return found[0]


def _listing(snapshot: Path, sizes: dict[str, int]) -> Listing:
    return Listing(snapshot, variants(sizes), any(name.endswith(".safetensors") for name in sizes))


def _cached_sizes(snapshot: Path) -> dict[str, int]:
    files = filter(Path.is_file, snapshot.rglob("*"))
    return {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in files}
