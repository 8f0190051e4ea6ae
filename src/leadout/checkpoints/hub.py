"""Downloading from the Hub, and falling back on its local cache."""

import glob
import logging
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub.utils.tqdm import tqdm

from leadout.checkpoints.hub_cache import CachedRepository, has_weights
from leadout.checkpoints.hub_errors import NOT_THE_HUB, explain, seconds_to_retry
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
    "additional_chat_templates/tool_use.jinja",
    INDEX,
    MASK_EMBEDDING,
]
# The Hub counts requests in windows of five minutes.
_LONGEST_WAIT_SECONDS = 300
_WAITS = 2

_T = TypeVar("_T")


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def download(repository: str, commit: str, patterns: list[str], cache: Path | None = None) -> None:
    _ask(repository, commit, partial(_snapshot, cache_dir=cache, allow_patterns=patterns))


def download_sizes(
    repository: str, commit: str, names: Sequence[str], cache: Path
) -> dict[str, int]:
    """What each file would add to `cache`: nothing, if another commit has brought its contents."""
    rehearse = partial(
        huggingface_hub.snapshot_download,
        cache_dir=cache,
        allow_patterns=list(map(glob.escape, names)),
        tqdm_class=_NoBar,
        dry_run=True,
    )
    files = _ask(repository, commit, rehearse)
    assert isinstance(files, list)
    return {file.filename: file.file_size for file in files if file.will_download}


def file_sizes(repository: str, revision: str | None, *, wait: bool) -> tuple[str, dict[str, int]]:
    """The commit, and all its files on the Hub. `wait` is for the end of a limit on requests."""
    info = _ask(repository, revision, partial(_info, files_metadata=True), wait=wait)
    if not info.sha or not re.fullmatch("[0-9a-f]{40}", info.sha):
        raise CheckpointError(f"cannot get {repository}: {NOT_THE_HUB}")
    return info.sha, {file.rfilename: file.size or 0 for file in info.siblings or ()}


def fetch_snapshot(repository: str, revision: str | None) -> Path:
    """The folder with its small files. Whatever the Hub does, what is cached can be used."""
    # A download that fails may already have moved the branch, so the cache is read first.
    cache = CachedRepository(repository)
    named, found = cache.named(revision), cache.candidates(revision)
    if len(found) == 1 and cache.is_settled(found[0], revision):
        with suppress(CheckpointError):
            return _whole(repository, found[0])
    try:
        # A download would retry a dead connection for long, and wait on a silent one for ever.
        wait = not any(map(has_weights, found))
        info = _ask(repository, revision, _info, wait=wait, may_be_folder=not cache.snapshots)
        if {file.rfilename for file in info.siblings or ()}.isdisjoint(_SMALL_FILES):
            raise CheckpointError(f"{repository} has no config.json and no complete GGUF file")
        return _ask(repository, revision, _small_files, wait=wait)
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
    return _ask(repository, snapshot.name, partial(_small_files, local_files_only=True))


def _small_files(repository: str, **options: Any) -> Path:
    return _snapshot(repository, allow_patterns=_SMALL_FILES, tqdm_class=_NoBar, **options)


def _snapshot(repository: str, **options: Any) -> Path:
    return Path(huggingface_hub.snapshot_download(repository, **options))


def _info(repository: str, **options: Any) -> huggingface_hub.ModelInfo:
    timeout = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
    return huggingface_hub.HfApi().model_info(repository, timeout=timeout, **options)


def _ask(
    repository: str,
    revision: str | None,
    request: Callable[..., _T],
    *,
    wait: bool = True,
    may_be_folder: bool = False,
) -> _T:
    """The client waits out a limit on requests for files, but not for a repository's commit."""
    waits = _WAITS if wait else 0
    while True:
        try:
            return request(repository, revision=revision)
        except Exception as error:  # the Hub's HTTP client has its own hierarchy of errors
            seconds = seconds_to_retry(error)
            if not waits or seconds is None or seconds > _LONGEST_WAIT_SECONDS:
                problem = explain(error, revision, may_be_folder=may_be_folder)
                raise CheckpointError(f"cannot get {repository}: {problem}") from None
        # The Hub rounds its figure down.
        log.warning("The Hub limits your requests; asking again in %d seconds.", seconds + 1)
        time.sleep(seconds + 1)
        waits -= 1
