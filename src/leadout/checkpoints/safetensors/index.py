"""The files that hold a folder's weights."""

from pathlib import Path

from leadout.checkpoints.files import read_json
from leadout.errors import CheckpointError

INDEX = "model.safetensors.index.json"


def shard_names(folder: Path) -> list[str]:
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
