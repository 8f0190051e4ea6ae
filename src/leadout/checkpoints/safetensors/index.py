"""The files that hold a folder's weights."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from leadout.checkpoints.files import read_json
from leadout.errors import CheckpointError

INDEX = "model.safetensors.index.json"
# Some exporters save the modules that they did not load, such as a head for drafting, beside the
# others, and leave them out of the index. Any other file may be a copy, or of another revision.
UNLISTED_SHARD = re.compile(r"(model[-_])?(mtp|extra)[\w-]*\.safetensors")


def shard_names(folder: Path) -> list[str]:
    listed = _listed_shards(folder)
    beside = {path.name for path in folder.glob("*.safetensors")} | hub_files(folder).keys()
    return listed + sorted(filter(UNLISTED_SHARD.fullmatch, beside - set(listed)))


def hub_listing(snapshot: Path) -> Path:
    """The Hub client's list of a commit's files."""
    return snapshot.parent.parent / "trees" / f"{snapshot.name}.json"


def hub_files(snapshot: Path) -> dict[str, Any]:
    """What that list says of each file. A folder outside the Hub's cache has none."""
    with suppress(CheckpointError, LookupError, TypeError, ValueError):
        return dict(read_json(hub_listing(snapshot))["files"])
    return {}


def _listed_shards(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return ["model.safetensors"]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(v) is str for v in weight_map.values()):
        raise CheckpointError(f"{folder / INDEX} has no weight_map from tensors to files")
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{folder / INDEX} names {name}, which is outside its folder")
    return names
