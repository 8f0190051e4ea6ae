"""Finding a checkpoint: a folder, a GGUF file, or a Hub repository in the local cache."""

import logging
import re
from pathlib import Path

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.gguf.checkpoint import GgufCheckpoint
from leadout.checkpoints.hub import GGUF_ON_HUB, fetch_snapshot
from leadout.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint
from leadout.errors import CheckpointError

log = logging.getLogger(__name__)


def locate(model: str, revision: str | None = None) -> Checkpoint:
    """Resolve `model` and fetch all but its weights, so that a bad config fails before them."""
    path = Path(model).expanduser()
    if path.is_dir() or path.is_file():
        if revision is not None:
            log.warning("The revision %s has no effect, as %s is a local path.", revision, model)
        form = GgufCheckpoint if path.is_file() else SafetensorsCheckpoint
        return form(model, path, None)
    if model.endswith(".gguf") or re.fullmatch(r"[\w.-]+/[\w.-]+:\w+", model):
        raise CheckpointError(f"there is no file {model}. {GGUF_ON_HUB}")
    if path.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise CheckpointError(f"there is no folder {model}")
    folder = fetch_snapshot(model, revision)
    return SafetensorsCheckpoint(model, folder, folder.name)
