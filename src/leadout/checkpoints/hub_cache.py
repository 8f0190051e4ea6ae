"""What the Hub's local cache holds of a repository, told without the network."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from leadout.checkpoints.safetensors.index import hub_files, hub_listing, shard_names
from leadout.errors import CheckpointError

_COMMIT_START = re.compile("[0-9a-fA-F]{4,40}")
_SHA256 = re.compile("[0-9a-f]{64}")
_PREFIX = "models--"


class Snapshot(NamedTuple):
    repository: str
    commit: str


def snapshot_at(folder: Path) -> Snapshot | None:
    """The cache keeps a commit in models--OWNER--NAME/snapshots/COMMIT, and GGUF files below."""
    if folder.suffix == ".gguf":
        return next(filter(None, map(snapshot_at, folder.parents)), None)
    repository = folder.parent.parent.name
    if folder.parent.name != "snapshots" or not repository.startswith(_PREFIX):
        return None
    return Snapshot(_name(repository), folder.name)


def cached_repositories(cache: Path) -> dict[str, Path]:
    return {_name(folder.name): folder for folder in cache.glob(f"{_PREFIX}*")}


def _name(folder: str) -> str:
    return folder.removeprefix(_PREFIX).replace("--", "/")


def hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def gguf_caches() -> list[Path]:
    """llama.cpp keeps its files in the same layout, and prefers LLAMA_CACHE to the Hub's cache."""
    own = [Path(folder).expanduser().resolve()] if (folder := os.getenv("LLAMA_CACHE")) else []
    return list(dict.fromkeys([*own, hub_cache()]))


def known_sha256(snapshot: Path, name: str) -> str | None:
    """Of a large file, where a cache tells it, which it may before the file is downloaded."""
    path = snapshot / name
    if not path.exists():
        with suppress(LookupError, TypeError):
            return str(hub_files(snapshot)[name]["lfs_sha256"])
        return None
    # A repository's blob is named by it, and may link on to a shared one that has another hash.
    while path.is_symlink():
        path = path.parent / path.readlink()
        if _SHA256.fullmatch(path.name):
            return path.name
    return None


def record_revision(snapshot: Path, revision: str) -> None:
    """So that a branch or a tag resolves offline. The cache may be read-only."""
    refs = snapshot.parent.parent / "refs"
    ref = Path(os.path.normpath(refs / revision))
    if snapshot.name.startswith(revision.lower()) or not ref.is_relative_to(refs):
        return
    with suppress(OSError):
        ref.parent.mkdir(parents=True, exist_ok=True)
        partial = ref.with_name(f"{ref.name}.{os.getpid()}.tmp")
        partial.write_text(snapshot.name, "ascii")
        partial.replace(ref)


class CachedRepository:
    def __init__(self, name: str, holding: str = "config.json", cache: Path | None = None) -> None:
        """Only the snapshots with a file that matches `holding` count."""
        self._folder = (cache or hub_cache()) / (_PREFIX + name.replace("/", "--"))
        try:
            folders = sorted(self._folder.glob("snapshots/*"))
        except (OSError, ValueError):  # no repository can have this name
            folders = []
        self.snapshots = [each for each in folders if any(map(Path.exists, each.glob(holding)))]

    def snapshot(self, commit: str) -> Path:
        """It may not exist yet."""
        return self._folder / "snapshots" / commit

    def named(self, revision: str | None) -> list[Path]:
        """The snapshot of a branch, a tag or a commit. A short id may fit several."""
        revision = revision or constants.DEFAULT_REVISION
        try:
            commit = (self._folder / "refs" / revision).read_text("ascii").strip()
        except (OSError, ValueError):
            commit = revision
        if not _COMMIT_START.fullmatch(commit):
            return []
        return [folder for folder in self.snapshots if folder.name.startswith(commit.lower())]

    def candidates(self, revision: str | None) -> list[Path]:
        """The snapshots that can serve for `revision` while the Hub is out of reach."""
        named = self.named(revision)
        if revision is not None or any(map(has_weights, named)):
            return named
        # A download by commit records no `main`, and a mere plan moves it ahead of the weights.
        return list(filter(has_weights, self.snapshots)) or named

    def has_safetensors(self, revision: str | None) -> bool:
        return any(map(has_weights, self.candidates(revision)))

    def is_settled(self, snapshot: Path, revision: str | None) -> bool:
        """Whether the Hub has nothing to add: this is a commit, and its list of files is here."""
        pinned = revision is not None and snapshot.name.startswith(revision.lower())
        return pinned and hub_listing(snapshot).is_file()


def has_weights(snapshot: Path) -> bool:
    try:
        return all((snapshot / name).exists() for name in shard_names(snapshot))
    except CheckpointError:
        return False
