"""Downloading from the Hub, and falling back on its local cache."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from leadout.checkpoints.hub_cache import CachedRepository
from leadout.checkpoints.safetensors.index import INDEX
from leadout.errors import CheckpointError

log = logging.getLogger(__name__)

# A pickle, which is fetched only so that its presence shows offline too. It is never opened.
MASK_EMBEDDING = "mask_embedding.pt"
# No code.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
    MASK_EMBEDDING,
]


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def download(
    repository: str, revision: str | None, files: list[str], *, quiet: bool = False
) -> Path:
    with _explaining(repository, revision):
        folder = huggingface_hub.snapshot_download(
            repository,
            revision=revision,
            allow_patterns=files,
            tqdm_class=_NoBar if quiet else None,
        )
    return Path(folder)


def file_sizes(repository: str, revision: str | None) -> tuple[Path, dict[str, int]]:
    """The folder that the commit has or will have in the cache, and all its files on the Hub."""
    with _explaining(repository, revision):
        timeout = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
        info = huggingface_hub.HfApi().model_info(
            repository, revision=revision, timeout=timeout, files_metadata=True
        )
    # It fetches no file, but records the commit of a branch or a tag, for a start offline.
    folder = download(repository, revision, [], quiet=True)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return folder.with_name(info.sha or folder.name), sizes


def fetch_snapshot(repository: str, revision: str | None) -> Path:
    """The folder with its small files. Whatever the Hub does, what is cached can be used."""
    # A download that fails may already have moved the branch, so the cache is read first.
    cache = CachedRepository(repository)
    named, found = cache.named(revision), cache.candidates(revision)
    if len(found) == 1 and cache.is_settled(found[0], revision):
        with suppress(CheckpointError):
            return _whole(repository, found[0])
    try:
        if cache.snapshots:
            # A download would retry a dead connection for long, and wait on a silent one for ever.
            with _explaining(repository, revision):
                timeout = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
                huggingface_hub.HfApi().model_info(repository, revision=revision, timeout=timeout)
        return download(repository, revision, _SMALL_FILES, quiet=True)
    except CheckpointError as error:
        if not cache.snapshots:
            raise
        if len(found) != 1:
            commits = ", ".join(folder.name for folder in found or cache.snapshots)
            raise CheckpointError(
                f"{error}. The cache holds {commits}; give the one that you want as the revision"
            ) from None
        folder = _whole(repository, found[0])
        if found != named or not huggingface_hub.constants.HF_HUB_OFFLINE:
            log.warning("Using the cached commit %s; %s.", folder.name, error)
        return folder


def _whole(repository: str, snapshot: Path) -> Path:
    """A template or a generation config that was never fetched must not pass for an absent one."""
    with _explaining(repository, snapshot.name):
        folder = huggingface_hub.snapshot_download(
            repository, revision=snapshot.name, allow_patterns=_SMALL_FILES, local_files_only=True
        )
    return Path(folder)


@contextmanager
def _explaining(repository: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        problem = "it is gated; accept its terms on the Hub and run `hf auth login`"
    except hub_errors.RevisionNotFoundError:
        problem = f"it has no revision {revision}"
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        problem = "there is no such folder, and no such repository that you may read"
    except hub_errors.OfflineModeIsEnabled:
        problem = "HF_HUB_OFFLINE is set, so the Hub is not asked"
    except json.JSONDecodeError:
        problem = "something other than the Hub answered; sign in to the network or check the proxy"
    except Exception as error:  # the Hub's HTTP client has its own hierarchy of errors
        problem = str(error).strip().partition("\n")[0].rstrip(".")
    else:
        return
    raise CheckpointError(f"cannot get {repository}: {problem}") from None
