"""The room on a disk, once the weights that are still to be downloaded have taken theirs."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Download(NamedTuple):
    # It may not exist yet.
    folder: Path
    nbytes: int


def bytes_beside(path: Path, downloads: Sequence[Download]) -> int:
    """How much of `downloads` goes to the file system of `path`."""
    device = _nearest(path).stat().st_dev
    return sum(each.nbytes for each in downloads if _nearest(each.folder).stat().st_dev == device)


def bytes_left(path: Path, downloads: Sequence[Download]) -> int:
    """Negative where they do not fit."""
    return shutil.disk_usage(_nearest(path)).free - bytes_beside(path, downloads)


def shortage(downloads: Sequence[Download]) -> str | None:
    """Why they do not fit their disks, if they do not."""
    for folder, nbytes in downloads:
        if nbytes and (left := bytes_left(folder, downloads)) < 0:
            needed = bytes_beside(folder, downloads)
            return (
                f"the download needs {needed / 1e9:.2f} GB in {folder}, whose disk has "
                f"{(needed + left) / 1e9:.2f} GB free; make room, or move that cache to a larger "
                "disk with HF_HUB_CACHE (or LLAMA_CACHE, for GGUF files)"
            )
    return None


def _nearest(path: Path) -> Path:
    return next(filter(Path.exists, (path, *path.absolute().parents)))
