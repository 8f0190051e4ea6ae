"""Bytes as text, in whichever of UTF-8, UTF-16 and UTF-32 an editor or a shell saved them."""

import json

# It follows the file's name in a message.
LFS_POINTER = "is a Git LFS pointer; run `git lfs pull`"
_POINTER_OPENING = "version https://git-lfs"


def is_lfs_pointer(content: bytes | str) -> bool:
    """Its first hundred bytes are enough. A clone without Git LFS has these for large files."""
    opening = content[: len(_POINTER_OPENING)]
    return (opening if isinstance(opening, str) else opening.decode("latin-1")) == _POINTER_OPENING


def decode_text(data: bytes) -> str:
    """Drops a byte-order mark, and keeps line endings. Raises `UnicodeDecodeError`."""
    return data.decode(json.detect_encoding(data))


def failing_line(error: UnicodeDecodeError) -> int:
    """The line, counted from 1, at which `decode_text` stopped."""
    return error.object.count(b"\n", 0, error.start) + 1
