"""The fixed text of calls to some tools, which a drafter can offer before any call was made."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from leadout.chat.conversation import Tool, ToolCall
from leadout.chat.tools.base import CallFormat

# Stands for a value. Unicode reserves it for such use.
_BLANK = "\ufdd1"
# This bounds the time that a request with very many tools takes.
_MOST_PIECES, _LONGEST_PIECE = 256, 256


def outlines(calls: CallFormat, tools: Sequence[Tool]) -> list[str]:
    """What `calls` writes before, between and after the values, each piece once."""
    pieces: dict[str, None] = {}
    for tool in tools[:_MOST_PIECES]:
        for keys in _likely_keys(tool.parameters):
            text = calls.write([ToolCall("", tool.name, dict.fromkeys(keys, _BLANK))])
            pieces |= dict.fromkeys(text.split(_BLANK))
    return [piece for piece in pieces if len(piece) <= _LONGEST_PIECE][:_MOST_PIECES]


def _likely_keys(schema: Mapping[str, Any]) -> Iterator[list[str]]:
    """Those that are required, and then all. A schema is the client's, and may be malformed."""
    members, required = schema.get("properties"), schema.get("required")
    keys = list(members)[:_MOST_PIECES] if isinstance(members, Mapping) else []
    if isinstance(required, list):
        names = {name for name in required if isinstance(name, str)}
        yield [key for key in keys if key in names]
    yield keys
