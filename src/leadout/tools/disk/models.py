"""The downloaded models. Other programs share them, so they are only ever listed."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from leadout.checkpoints.hub_cache import cached_repositories, gguf_caches, hub_cache
from leadout.tools.disk.entry import Entry


def models() -> Iterator[Entry]:
    """The Hub's own scan leaves out unfinished downloads, and models with a broken link or ref."""
    for cache in gguf_caches():
        elsewhere = [] if cache == hub_cache() else ["--cache-dir", str(cache)]
        for name, folder in cached_repositories(cache).items():
            files = []
            for path in (*folder.glob("blobs/*"), *folder.glob("snapshots/**/*")):
                with suppress(OSError, RuntimeError):  # the latter for a loop of links
                    if _is_file_of(cache, path):
                        files.append(path.stat())
            if files:
                yield Entry(
                    kind="model",
                    path=folder,
                    files=files,
                    used_at=max(file.st_atime for file in files),
                    models=[name],
                    command=shlex.join(["hf", "cache", "rm", f"model/{name}", *elsewhere]),
                )


def _is_file_of(cache: Path, path: Path) -> bool:
    return path.resolve().is_relative_to(cache) and path.is_file()
