"""Reading a checkpoint's JSON files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from leadout.errors import CheckpointError
from leadout.text_files import LFS_POINTER, is_lfs_pointer

MAX_JSON_BYTES = 256 * 2**20


def refuse_pointer(opening: bytes, origin: object) -> None:
    if is_lfs_pointer(opening):
        raise CheckpointError(f"{origin} {LFS_POINTER}")


def parse_object(text: bytes, origin: str) -> dict[str, Any]:
    """Decode a JSON object. A byte-order mark and UTF-16 are accepted, as editors write them."""
    refuse_pointer(text, origin)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{origin} must hold a JSON object")
    return value


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise CheckpointError(f"{path} is larger than the limit of 256 MiB")
        return parse_object(path.read_bytes(), str(path))
    except OSError as error:
        if optional and isinstance(error, FileNotFoundError):
            return {}
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
