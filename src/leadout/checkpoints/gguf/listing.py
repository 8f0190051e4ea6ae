"""The GGUF files of a repository: on the Hub, or in the caches while the Hub is out of reach."""

import logging
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from leadout.checkpoints.gguf.choice import Variant, matching, variants
from leadout.checkpoints.hub import file_sizes
from leadout.checkpoints.hub_cache import CachedRepository, gguf_caches
from leadout.errors import CheckpointError

log = logging.getLogger(__name__)


class Listing(NamedTuple):
    # Where each cache has or would have the commit, which names them. The preferred one is first.
    snapshots: list[Path]
    variants: list[Variant]
    has_safetensors: bool
    # The revision that the Hub resolved, or `None` if a cache stands in for it.
    resolved: str | None

    @property
    def commit(self) -> str:
        return self.snapshots[0].name


def cached_repositories(repository: str) -> list[CachedRepository]:
    return [CachedRepository(repository, "**/*.gguf", cache) for cache in gguf_caches()]


def list_repository(repository: str, revision: str | None, choice: str, drafter: bool) -> Listing:
    """Of the cached commits, only one that holds all of `choice` can stand in for the Hub."""
    caches = cached_repositories(repository)
    usable: dict[str, Listing] = {}
    for folder in (folder for cache in caches for folder in cache.snapshots):
        cached = _listing([folder], _cached_sizes(folder), None)
        if matching(cached.variants, choice, drafter=drafter):
            usable.setdefault(cached.commit, cached)
    named = {folder.name for cache in caches for folder in cache.named(revision)} & usable.keys()
    # Other programs move `main` ahead of the weights.
    found = sorted(named or (usable if revision is None else ()))
    try:
        commit, sizes = file_sizes(repository, revision, wait=len(found) != 1)
    except CheckpointError as error:
        if not usable:
            raise
        if len(found) != 1:
            raise CheckpointError(
                f"{error}. The cache holds {', '.join(found or usable)}; "
                "give the one that you want as the revision"
            ) from None
        if not (named and constants.HF_HUB_OFFLINE):
            log.warning("Using the cached commit %s; %s.", found[0], error)
        return usable[found[0]]
    snapshots = [cache.snapshot(commit) for cache in caches]
    return _listing(snapshots, sizes, revision or constants.DEFAULT_REVISION)


def _listing(snapshots: list[Path], sizes: dict[str, int], resolved: str | None) -> Listing:
    has_safetensors = any(name.endswith(".safetensors") for name in sizes)
    return Listing(snapshots, variants(sizes), has_safetensors, resolved)


def _cached_sizes(snapshot: Path) -> dict[str, int]:
    files = filter(Path.is_file, snapshot.rglob("*"))
    return {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in files}
