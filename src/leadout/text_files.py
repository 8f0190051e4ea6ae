"""Bytes as text, in whichever of UTF-8, UTF-16 and UTF-32 an editor or a shell saved them."""

import json


def decode_text(data: bytes) -> str:
    """Drops a byte-order mark, and keeps line endings. Raises `UnicodeDecodeError`."""
    return data.decode(json.detect_encoding(data))


def failing_line(error: UnicodeDecodeError) -> int:
    """The line, counted from 1, at which `decode_text` stopped."""
    return error.object.count(b"\n", 0, error.start) + 1
