"""What a source is, and the files that travel with its weights."""

import hashlib
import json
import logging
import re
from functools import partial
from pathlib import Path
from typing import Any

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.files import read_json
from leadout.checkpoints.hub import download
from leadout.checkpoints.hub_cache import snapshot_at
from leadout.checkpoints.safetensors.index import shard_names
from leadout.errors import CheckpointError
from leadout.tools.convert.destination import RECORD, File
from leadout.tools.convert.shards import copy_chunks

log = logging.getLogger(__name__)

# The tokenizer, the templates, the licence, and the code that `auto_map` names for other engines.
_COMPANIONS = ["*.json", "*.jinja", "*.py", "*.txt", "*.md", "*.model", "LICEN[CS]E*", "NOTICE*"]
_COMPANION_FOLDERS = ("additional_chat_templates",)
# Weights in any format would be the old ones, and signatures would vouch for those.
_STALE = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|sig|sha256)(\.index\.json)?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def identify(source: Checkpoint) -> dict[str, Any]:
    """Its name and commit as far as they can be told, and no path of this machine."""
    if source.commit:
        return {"name": source.name, "commit": source.commit}
    folder = source.folder.resolve()
    if snapshot := snapshot_at(folder):
        return {"name": snapshot.repository, "commit": snapshot.commit}
    try:  # `hf download --local-dir` leaves this
        note = (folder / ".cache/huggingface/download/config.json.metadata").read_text("ascii")
    except (OSError, ValueError):
        note = ""
    return {"name": folder.name, "commit": match[0] if (match := _COMMIT.match(note)) else None}


def describe_origin(source: Checkpoint) -> dict[str, Any]:
    """It changes whenever the source may have. Hashing a folder's weights would take minutes."""
    origin = identify(source)
    if source.commit is None:
        stats = {name: (source.folder / name).stat() for name in shard_names(source.folder)}
        files = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
        origin["fingerprint"] = digest([source.config().values, files])
    if earlier := read_json(source.folder / RECORD, optional=True):
        origin["provenance"] = earlier
    return origin


def fetch_companions(source: Checkpoint) -> None:
    if source.commit is not None:
        try:
            download(source.name, source.commit, _COMPANIONS)
        except CheckpointError as error:
            log.warning("Its licence and code are copied only if they are cached: %s.", error)


def companions(source: Checkpoint) -> list[File]:
    """Their contents: the links of a Hub snapshot would dangle elsewhere."""
    files, left_out = [], []
    replaced = {"config.json", RECORD, *shard_names(source.folder)}
    paths = [path for name in _COMPANION_FOLDERS for path in (source.folder / name).glob("*")]
    for path in sorted([*source.folder.iterdir(), *paths]):
        name = path.relative_to(source.folder).as_posix()
        if name.startswith(".") or name in replaced or name in _COMPANION_FOLDERS:
            continue
        if path.is_file() and not _STALE.fullmatch(name):
            files.append(_copy(name, path))
        elif not name.endswith(".index.json"):
            left_out.append(name)
    if left_out:
        log.info("Not copied: %s", ", ".join(map(ascii, left_out)))
    return files


def _copy(name: str, path: Path) -> File:
    size = path.stat().st_size
    return File(name, size, partial(copy_chunks, path, size))
