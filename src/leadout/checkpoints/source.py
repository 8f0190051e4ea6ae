"""Finding a checkpoint: a folder, a GGUF file, or a Hub repository in the local cache."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from leadout.checkpoints.config import Config
from leadout.checkpoints.files import read_json
from leadout.checkpoints.gguf import names, settings, vocabulary
from leadout.checkpoints.gguf.container import GgufFile, read_gguf
from leadout.checkpoints.hub_cache import CachedRepository
from leadout.checkpoints.tensors import StoredTensor, read_headers, shard_names
from leadout.checkpoints.tokenizer import Tokenizer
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
    "model.safetensors.index.json",
    MASK_EMBEDDING,
]
_GGUF_ON_HUB = "For GGUF from the Hub, run `hf download REPOSITORY FILE` and give the file's path"


@dataclass(frozen=True)
class Source:
    name: str
    # A folder, or a GGUF file, which holds all that a folder does.
    folder: Path
    # `None` for a local path.
    commit: str | None

    def __str__(self) -> str:
        return f"{self.name} at commit {self.commit}" if self.commit else str(self.folder)

    @property
    def is_gguf(self) -> bool:
        return self.folder.is_file()

    @cached_property
    def gguf(self) -> GgufFile:
        """The file's own keys and tensors, where `is_gguf`."""
        return read_gguf(self.folder)

    def config(self) -> Config:
        if self.is_gguf:
            return settings.model_config(self.gguf)
        if not (self.folder / "config.json").exists():
            self._suggest_gguf()
        return Config.load(self.folder)

    def generation_config(self) -> Config:
        if self.is_gguf:
            return settings.generation_config(self.gguf)
        path = self.folder / "generation_config.json"
        return Config(read_json(path, optional=True), str(path))

    def tokenizer(self) -> Tokenizer:
        return vocabulary.read_tokenizer(self.gguf) if self.is_gguf else Tokenizer.load(self.folder)

    def tokenizer_config(self) -> dict[str, Any]:
        if self.is_gguf:
            return vocabulary.tokenizer_config(self.gguf)
        return read_json(self.folder / "tokenizer_config.json", optional=True)

    def headers(self) -> dict[str, StoredTensor]:
        """This downloads the weights that are missing."""
        if self.is_gguf:
            return names.stored_tensors(self.gguf, self.config())
        fetch_weights(self)
        return read_headers(self.folder)

    def _suggest_gguf(self) -> None:
        if self.commit is not None:
            raise CheckpointError(f"{self} has no config.json. {_GGUF_ON_HUB}")
        if found := min(self.folder.glob("*.gguf"), default=None):
            raise CheckpointError(f"{self} has no config.json; name a GGUF file, such as {found}")


def locate(model: str, revision: str | None = None) -> Source:
    """Resolve `model` and fetch all but its weights, so that a bad config fails before them."""
    path = Path(model).expanduser()
    if path.is_dir() or path.is_file():
        if revision is not None:
            log.warning("The revision %s has no effect, as %s is a local path.", revision, model)
        return Source(model, path, None)
    if model.endswith(".gguf") or re.fullmatch(r"[\w.-]+/[\w.-]+:\w+", model):
        raise CheckpointError(f"there is no file {model}. {_GGUF_ON_HUB}")
    if path.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise CheckpointError(f"there is no folder {model}")
    folder = _snapshot(model, revision)
    return Source(model, folder, folder.name)


def fetch_weights(source: Source) -> None:
    if source.commit is None:
        return
    if missing := [n for n in shard_names(source.folder) if not (source.folder / n).exists()]:
        download(source.name, source.commit, missing)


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


def _snapshot(repository: str, revision: str | None) -> Path:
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
