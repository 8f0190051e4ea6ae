"""Text from a server or a file: made safe to show, freed of secrets, searched for cycles."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(
    r"api[-_]?k|(?<![a-z])(keys?|token|hft|auth)$|secret|passw|credential|authorization",
    re.IGNORECASE,
)
_SECRET_IN_URL = re.compile(r"(?<=://)[^\s/]*(?=@)|(?<=[?&])([\w-]+=)[^\s&\"']+")
_VENDOR_KEY = re.compile(r"\b(hf_|bhk_|sk-)[\w-]{16,}")
# Masking a shorter secret would mangle ordinary words.
_SHORTEST_SECRET = 5

# Emoji and Persian need these.
_JOINERS = "\u200c\u200d"

_CYCLE_REPEATS = 4
_CYCLE_CHARACTERS = 400
_LONGEST_PERIOD = 8192


def printable(text: str, limit: int = 2000) -> str:
    """One line, without the characters that move a cursor or reorder what is shown."""
    line = " ".join(text[: 2 * limit].split())
    line = line if len(line) <= limit else f"{line[: limit - 1]}…"
    return "".join(
        "\ufffd" if unicodedata.category(c) in ("Cc", "Cf", "Cs") and c not in _JOINERS else c
        for c in line
    )


def masked(value: Any, secrets: Iterable[str] = ()) -> Any:
    """A JSON value without the known `secrets`, or anything that is named or shaped like one."""
    if isinstance(value, dict):
        return {
            key: MASK if item and _SECRET_NAME.search(key) else masked(item, secrets)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [masked(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            value = value.replace(secret, MASK)
    if "://" in value:
        value = _SECRET_IN_URL.sub(lambda match: (match[1] or "") + MASK, value)
    return _VENDOR_KEY.sub(MASK, value)


def ends_in_cycle(text: str) -> bool:
    """Whether the text ends with one passage at least four times over, for 400 characters."""
    for period in range(1, min(len(text) // _CYCLE_REPEATS, _LONGEST_PERIOD) + 1):
        span = max(_CYCLE_REPEATS * period, _CYCLE_CHARACTERS)
        if span > len(text) or text[-1] != text[-1 - period]:
            continue
        if text[-span:-period] == text[period - span :]:
            return True
    return False
