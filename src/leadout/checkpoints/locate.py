"""Finding a checkpoint: a folder, a GGUF file, or a Hub repository in the local cache."""

import logging
from pathlib import Path

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.gguf.checkpoint import GgufCheckpoint
from leadout.checkpoints.gguf.choice import choose
from leadout.checkpoints.gguf.listing import Listing, cached_repositories, list_repository
from leadout.checkpoints.gguf.remote import HubGgufCheckpoint
from leadout.checkpoints.hub import fetch_snapshot
from leadout.checkpoints.hub_cache import CachedRepository
from leadout.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint
from leadout.config.hub_id import split_hub_id
from leadout.errors import CheckpointError

log = logging.getLogger(__name__)


def locate(model: str, revision: str | None = None, *, drafter: bool = False) -> Checkpoint:
    """Resolve `model` and fetch all but its weights, so that a bad config fails before them."""
    path = Path(model).expanduser()
    if path.is_dir() or path.is_file():
        if revision is not None:
            log.warning("The revision %s has no effect, as %s is a local path.", revision, model)
        form = GgufCheckpoint if path.is_file() else SafetensorsCheckpoint
        return form(model, path, None)
    if path.exists() or not (hub_id := split_hub_id(model)):
        if model.endswith(".gguf"):
            raise CheckpointError(f"there is no file {model}; on the Hub, it is REPOSITORY:FILE")
        raise CheckpointError(f"there is no folder {model}")
    repository, choice = hub_id
    if choice:
        listing = list_repository(repository, revision, choice, drafter)
    elif offered := gguf_repository(repository, revision, drafter=drafter):
        listing = offered
    else:
        folder = fetch_snapshot(repository, revision)
        return SafetensorsCheckpoint(repository, folder, folder.name)
    parts = choose(repository, listing.variants, choice, drafter).parts
    name = f"{repository}:{parts[0]}"
    return _nearest_to_whole(
        [
            HubGgufCheckpoint(name, snapshot / parts[0], listing.commit, parts, listing.resolved)
            for snapshot in listing.snapshots
        ]
    )


def _nearest_to_whole(copies: list[HubGgufCheckpoint]) -> Checkpoint:
    """Of one file's places in the caches, the first that leaves the least to download."""
    choices = [copy for copy in copies if not copy.missing_weights()][:1] or copies
    if len(choices) == 1:
        return choices[0]
    return min(choices, key=lambda copy: sum(each.nbytes for each in copy.downloads()))


def gguf_repository(model: str, revision: str | None, *, drafter: bool = False) -> Listing | None:
    """Its files, if `model` is a repository with GGUF files alone, and chooses none of them."""
    if Path(model).expanduser().exists() or split_hub_id(model) != (model, ""):
        return None
    if CachedRepository(model).has_safetensors(revision):
        return None
    try:
        listing = list_repository(model, revision, "", drafter)
    except CheckpointError:
        if any(cache.snapshots for cache in cached_repositories(model)):
            raise
        return None  # `fetch_snapshot` finds something in the cache, or names the same cause
    return listing if listing.variants and not listing.has_safetensors else None
