"""Finding a checkpoint: a folder as it is, or a Hub repository in the local cache."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from leadout.checkpoints.config import Config
from leadout.checkpoints.files import read_json
from leadout.checkpoints.tensors import StoredTensor, read_headers, shard_names
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.errors import CheckpointError

log = logging.getLogger(__name__)

# No code and no pickles.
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
]


@dataclass(frozen=True)
class Source:
    name: str
    # A folder, or a GGUF file, which holds all that a folder does.
    folder: Path
    # `None` for a folder.
    commit: str | None

    def __str__(self) -> str:
        return f"{self.name} at commit {self.commit}" if self.commit else str(self.folder)

    @property
    def is_gguf(self) -> bool:
        return self.folder.is_file()

    def config(self) -> Config:
        return Config.load(self.folder)

    def generation_config(self) -> Config:
        path = self.folder / "generation_config.json"
        return Config(read_json(path, optional=True), str(path))

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder)

    def tokenizer_config(self) -> dict[str, Any]:
        return read_json(self.folder / "tokenizer_config.json", optional=True)

    def headers(self) -> dict[str, StoredTensor]:
        """This downloads the weights that are missing."""
        fetch_weights(self)
        return read_headers(self.folder)


def locate(model: str, revision: str | None = None) -> Source:
    """Resolve `model` and fetch all but its weights, so that a bad config fails before them."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            log.warning("The revision %s has no effect, as %s is a folder.", revision, model)
        return Source(model, path, None)
    if path.exists():
        raise CheckpointError(f"{model} is a file; give a folder of safetensors or a Hub id")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise CheckpointError(f"there is no folder {model}")
    folder = download(model, revision, _SMALL_FILES)
    return Source(model, folder, folder.name)


def fetch_weights(source: Source) -> None:
    missing = [name for name in shard_names(source.folder) if not (source.folder / name).exists()]
    if missing and source.commit is not None:
        download(source.name, source.commit, missing)


def download(repository: str, revision: str | None, files: list[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=files
        )
    except hub_errors.GatedRepoError:
        problem = "it is gated; accept its terms on the Hub and run `hf auth login`"
    except hub_errors.RevisionNotFoundError:
        problem = f"it has no revision {revision}"
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        problem = "there is no such folder, and no such repository that you may read"
    except Exception as error:  # the Hub's HTTP client has its own hierarchy of errors
        problem = str(error).strip().partition("\n")[0]
    else:
        return Path(folder)
    raise CheckpointError(f"cannot get {repository}: {problem}")
