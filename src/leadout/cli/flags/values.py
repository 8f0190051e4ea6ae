"""Readers of flag values. Each raises `ValueError` with a phrase that can follow a flag's name."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from leadout.text_files import LFS_POINTER, decode_text, failing_line, is_lfs_pointer

MAX_FILE_BYTES = 256 * 1024
MAX_NESTING = 32

BOOLEANS: Mapping[str, bool] = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}

# As in vLLM, a small letter is a power of 1000 and a capital a power of 1024.
_MULTIPLIERS = {"": 1} | {
    suffix: base**power
    for power, letter in enumerate("KMGT", start=1)
    for suffix, base in ((letter.lower(), 1000), (letter, 1024), (f"{letter}iB", 1024))
}
_SCALED = re.compile(r"([+-]?[0-9][0-9_]{0,29})(\.[0-9]{1,9})?([A-Za-z]*)")
_SITE = re.compile(r"([a-z][a-z0-9+.-]*)://[^/?#\s]+")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def text(value: str) -> str:
    if not value.strip():
        raise ValueError("must not be empty")
    return value


def location(value: str) -> str:
    """A Hub id or a path. No shell has expanded a `~` that came from a file."""
    if text(value).startswith("~/"):
        return str(Path.home() / value[2:])
    return value


def boolean(value: str) -> bool:
    if value.lower() not in BOOLEANS:
        raise ValueError(f"must be true or false, not {value!r}")
    return BOOLEANS[value.lower()]


def integer(value: str) -> int:
    match = _SCALED.fullmatch(value.strip())
    # Without a suffix, "8.192" may well mean 8192, and "32.000" 32000.
    if not match or match[3] not in _MULTIPLIERS or (match[2] and not match[3]):
        raise ValueError(f"must be a whole number such as 8192, 8k or 8K, not {value!r}")
    return int(Decimal(match[1] + (match[2] or "")) * _MULTIPLIERS[match[3]])


def integer_or_auto(value: str) -> int | None:
    return None if value.lower() in ("auto", "-1") else integer(value)


def context_length(value: str) -> int | None:
    """To llama-server, 0 is the model's own length."""
    return integer_or_auto(value) or None


def number(value: str) -> float:
    try:
        result = float(value)
    except ValueError:
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"must be a number such as 0.85, not {value!r}")
    return result


def comma_separated(value: str) -> list[str]:
    return [item.strip() for item in value.split(",") if item.strip()]


def origin(value: str) -> str:
    """A site's URL as a browser names it: in small letters, without a path or the usual port."""
    if value in ("*", "localhost", "null"):
        return value
    if not (found := _SITE.match(value.strip().lower())):
        raise ValueError(
            f"must list URLs such as https://chat.example, or localhost or *, not {value!r}"
        )
    return found[0].removesuffix(_USUAL_PORTS.get(found[1], ""))


def url_path(value: str) -> str:
    """With a slash before each segment, and none at the end."""
    segments = [segment for segment in value.split("/") if segment]
    if not all(
        re.fullmatch(r"[\w.~@+=-]+", each, re.ASCII) and each.strip(".") for each in segments
    ):
        raise ValueError(f"must be a path such as /llm, not {value!r}")
    return "".join(f"/{segment}" for segment in segments)


def choice(meanings: Mapping[str, Any]) -> Callable[[str], Any]:
    def read(value: str) -> Any:
        if value.lower() not in meanings:
            raise ValueError(f"must be one of {', '.join(meanings)}, not {value!r}")
        return meanings[value.lower()]

    return read


def one_of(words: Iterable[str]) -> Callable[[str], Any]:
    return choice({word: word for word in words})


def json_object(value: str) -> dict[str, Any]:
    decoded = _decode(value)
    if not isinstance(decoded, dict):
        raise ValueError("must be a JSON object, such as '{\"key\": 1}'")
    return decoded


def json_origins(value: str) -> list[str]:
    decoded = _decode(value)
    if not isinstance(decoded, list) or not all(isinstance(item, str) for item in decoded):
        raise ValueError('must be a JSON list of strings, such as \'["a", "b"]\'')
    return list(map(origin, decoded))


def listed_origins(value: str) -> list[str]:
    return list(map(origin, comma_separated(value)))


def json_or_text(value: str) -> Any:
    """The value of a dotted key, which is JSON if it can be."""
    try:
        return _decode(value.lower() if value in ("True", "False") else value)
    except ValueError:
        if value.startswith(("{", "[")):
            raise
        return value


def file_text(path: str) -> str:
    try:
        with Path(location(path)).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"cannot read {path}: it is over {MAX_FILE_BYTES // 1024} KiB")
    if is_lfs_pointer(data):
        raise ValueError(f"cannot read {path}: it {LFS_POINTER}")
    try:
        return re.sub(r"\r\n?", "\n", decode_text(data))
    except UnicodeDecodeError as error:
        line = failing_line(error)
        raise ValueError(f"cannot read {path}: line {line} is not UTF-8 text") from None


def key_file(path: str) -> list[str]:
    lines = (line.strip() for line in file_text(path).splitlines())
    if keys := [line for line in lines if line and not line.startswith("#")]:
        return keys
    raise ValueError(f"needs one key a line, but {path} holds none")


def template(value: str) -> str:
    """A template's text, given as such or by the name of its file."""
    return value if "{{" in value or "{%" in value else file_text(value)


def _decode(value: str) -> Any:
    too_deep = f"must not be nested over {MAX_NESTING} deep"
    try:
        decoded = json.loads(value, parse_float=number, parse_constant=number)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"is not valid JSON ({error.msg} at character {error.pos + 1}); "
            "in a shell, put the whole value in single quotes"
        ) from None
    except RecursionError:
        raise ValueError(too_deep) from None
    level = [decoded]
    for _ in range(MAX_NESTING + 1):
        nested = (item for item in level if isinstance(item, dict | list))
        level = [v for item in nested for v in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise ValueError(too_deep)
    return decoded
