"""Reasoning as `encrypted_content`, for clients that send nothing else of it back.

It is only encoded. The same reply shows the text, and a key would have to outlast the server. What
comes back is read as any text of the client's, so a forged one gains nothing.
"""

import base64
from collections.abc import Mapping
from typing import Any

_PREFIX = "leadout.1."


def with_encrypted_content(item: Mapping[str, Any]) -> dict[str, Any]:
    """An output item of the Responses API."""
    if item["type"] != "reasoning":
        return dict(item)
    text = "".join(part["text"] for part in item["content"])
    return {**item, "encrypted_content": _PREFIX + base64.b64encode(text.encode()).decode()}


def decrypted(content: object) -> str | None:
    """`None` if it is another server's, or damaged."""
    if not isinstance(content, str) or not content.startswith(_PREFIX):
        return None
    try:
        return base64.b64decode(content.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
