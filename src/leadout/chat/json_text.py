"""JSON as clients write it."""

import re
from typing import Any

from pydantic_core import from_json

_LEAD, _TRAIL = rb"\\u[dD][89abAB][\da-fA-F]{2}", rb"\\u[dD][c-fC-F][\da-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_LEAD, _TRAIL, _TRAIL, _LEAD, _TRAIL))
# These two bytes are in no UTF-8 text.
_BACKSLASH, _STAND_IN = b"\\\\", b"\xff\xfe"


def parse_json(text: bytes, *, allow_partial: bool = False) -> Any:
    """Raises `ValueError`, also for deep nesting. Half of a surrogate pair becomes U+FFFD.

    JavaScript counts in UTF-16, so a client that shortens a tool's output may cut an emoji in two.
    """
    try:
        return from_json(text, allow_partial=allow_partial, allow_inf_nan=False)
    except ValueError:
        if _STAND_IN in text:
            raise
    mended = _LONE_SURROGATE.sub(rb"\\ufffd", text.replace(_BACKSLASH, _STAND_IN))
    mended = mended.replace(_STAND_IN, _BACKSLASH)
    return from_json(mended, allow_partial=allow_partial, allow_inf_nan=False)
