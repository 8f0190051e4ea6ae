"""What every checkpoint gives, in the terms of a Hugging Face folder, whatever its form."""

import glob
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from leadout.checkpoints.config import Config
from leadout.checkpoints.hub import download, download_sizes
from leadout.checkpoints.room import Download, shortage
from leadout.checkpoints.tensors import StoredTensor
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.errors import CheckpointError


@dataclass(frozen=True)
class Checkpoint(ABC):
    name: str
    # A folder, or a GGUF file, which holds all that a folder does.
    folder: Path
    # `None` for a local path.
    commit: str | None

    # A converted config no longer tells which release it came from.
    has_original_config: ClassVar[bool]

    def __str__(self) -> str:
        return f"{self.name} at commit {self.commit}" if self.commit else str(self.folder)

    @property
    def repository(self) -> str:
        """Of a checkpoint on the Hub, whose name may also choose a file."""
        return self.name.partition(":")[0]

    @property
    def root(self) -> Path:
        """Of a checkpoint on the Hub: the folder that the repository's paths start from."""
        return self.folder

    @abstractmethod
    def config(self) -> Config: ...

    @abstractmethod
    def generation_config(self) -> Config: ...

    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def tokenizer_config(self) -> dict[str, Any]: ...

    @abstractmethod
    def peek_headers(self) -> dict[str, StoredTensor]:
        """Every tensor, at the path that it has or will have once `fetch_weights` has run."""

    @abstractmethod
    def missing_weights(self) -> list[str]:
        """The files that are still on the Hub, by their paths in the repository."""

    @abstractmethod
    def headers(self) -> dict[str, StoredTensor]:
        """Every tensor, ready to be read. This downloads the weights that are missing."""

    def weight_files(self) -> set[Path]:
        """Once they have been downloaded."""
        return {tensor.path for tensor in self.headers().values()}

    def downloads(self) -> list[Download]:
        """What `fetch_weights` would add to a cache now."""
        nbytes = sum(self._download_sizes.get(name, 0) for name in self.missing_weights())
        return [Download(self._cache, nbytes)] if nbytes else []

    def fetch_weights(self) -> None:
        """Download those that are missing."""
        if self.commit and (missing := self.missing_weights()):
            if problem := shortage(self.downloads()):
                raise CheckpointError(f"cannot get {self.name}: {problem}")
            download(self.repository, self.commit, list(map(glob.escape, missing)), self._cache)

    @property
    def _cache(self) -> Path:
        return self.root.parents[2]

    @cached_property
    def _download_sizes(self) -> dict[str, int]:
        assert self.commit
        return download_sizes(self.repository, self.commit, self.missing_weights(), self._cache)
