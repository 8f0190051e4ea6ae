"""What the Hub's local cache holds of a repository, told without the network."""

import re
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from leadout.checkpoints.safetensors.index import shard_names
from leadout.errors import CheckpointError

_COMMIT_START = re.compile("[0-9a-fA-F]{4,40}")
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
    return Snapshot(repository.removeprefix(_PREFIX).replace("--", "/"), folder.name)


class CachedRepository:
    def __init__(self, name: str, holding: str = "config.json") -> None:
        """Only the snapshots with a file that matches `holding` count."""
        cache = Path(constants.HF_HUB_CACHE).expanduser()
        self._folder = cache / (_PREFIX + name.replace("/", "--"))
        try:
            folders = sorted(self._folder.glob("snapshots/*"))
        except (OSError, ValueError):  # no repository can have this name
            folders = []
        self.snapshots = [each for each in folders if any(map(Path.exists, each.glob(holding)))]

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
        if revision is not None or any(map(_has_weights, named)):
            return named
        # A download by commit records no `main`, and a mere plan moves it ahead of the weights.
        return list(filter(_has_weights, self.snapshots)) or named

    def has_safetensors(self, revision: str | None) -> bool:
        return any(map(_has_weights, self.candidates(revision)))

    def is_settled(self, snapshot: Path, revision: str | None) -> bool:
        """Whether the Hub has nothing to add: this is a commit, and its list of files is here."""
        pinned = revision is not None and snapshot.name.startswith(revision.lower())
        return pinned and (self._folder / "trees" / f"{snapshot.name}.json").is_file()


def _has_weights(snapshot: Path) -> bool:
    try:
        return all((snapshot / name).exists() for name in shard_names(snapshot))
    except CheckpointError:
        return False
