"""The sizes and the place of the store of replies, for the server, the plan and `leadout cache`."""

from pathlib import Path

# All of it without a folder, and otherwise what the disk does not take.
REPLY_MEMORY_BYTES = 32 * 2**20
REPLY_DISK_BYTES = 2**30
LEAST_REPLY_BYTES = 10**6


def store_path(kv_cache_dir: str) -> Path:
    """The folder of this file holds nothing else but SQLite's own files beside it."""
    return Path(kv_cache_dir).expanduser() / "leadout-replies" / "replies.sqlite3"


def damaged_folder(store: Path) -> Path:
    """Where the folder of a damaged store is set aside."""
    return store.parent.with_suffix(".damaged")
