"""The flags that the measuring commands share."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from leadout.cli.flags import keys, values
from leadout.cli.flags.parser import Flag, Parser
from leadout.errors import OptionError
from leadout.tools.bench.endpoint import Endpoint

KEY_VARIABLES = (keys.VLLM_VARIABLE, keys.LLAMA_VARIABLE)
MAX_TOKENS = 2**22
MAX_CONCURRENCY = 512

# A report states these, so `--extra-body` may not change them behind it.
_OWN_FIELDS = ("model", "messages", "stream", "stream_options", "n", "max_tokens", "temperature")


def between(low: int, high: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not low <= (value := values.integer(text)) <= high:
            raise ValueError(f"must be from {low} to {high}, not {text}")
        return value

    return read


def listed(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """For a flag that takes "many", each of which may be several with commas between."""
    return lambda text: [read(item) for item in values.comma_separated(text) or [text]]


def _temperature(text: str) -> float:
    if not 0 <= (value := values.number(text)) <= 2:
        raise ValueError(f"must be from 0 to 2, not {text}")
    return value


URL = Flag("URL", help="the server, such as http://localhost:8000, with or without /v1")
API_KEY = Flag("--api-key", help=f"the server's key; on loopback, {' or '.join(KEY_VARIABLES)}")
TEMPERATURE = Flag("--temperature", _temperature, "for every request (default 0)")
SHARED = {
    "server": (
        Flag("--model", help="the served name (default: the first that the server lists)"),
        API_KEY,
        Flag("--extra-body", values.json_object, "fields to add to each request; null removes one"),
        Flag("--timeout", between(1, 10**6), "seconds of silence to wait (default 1800)"),
    ),
    "results": (
        Flag("--output -o", values.location, "the result file (default: leadout-KIND-TIME.json)"),
        Flag("--label", help="the run's name in comparisons"),
        Flag("--json", values.boolean, "print the result as JSON"),
    ),
}


def read_flags(parser: Parser, words: Sequence[str]) -> dict[str, Any]:
    """The values of a `listed` flag are gathered from all its uses, without repeats."""
    if len(words) > 1 and words[0].startswith("-") and re.match("https?://", words[-1]):
        words = [words[-1], *words[:-1]]  # or a flag that takes many would take the URL too
    arguments = parser.parse(words)
    lists: dict[str, list[Any]] = {}
    for (name, *inner), value in arguments.assignments:
        if isinstance(value, list) and not inner and name != "file":
            lists.setdefault(name, []).extend(item for items in value for item in items)
    given = arguments.settings()
    given |= {name: list(dict.fromkeys(items)) for name, items in lists.items()}
    for name, value in given.get("extra_body", {}).items():
        # Some servers refuse any temperature, so that one may be taken out.
        if name in _OWN_FIELDS and (name, value) != ("temperature", None):
            raise OptionError(f"--extra-body cannot set {name}, which the benchmark decides")
    return with_exported_key(given)


def with_exported_key(given: dict[str, Any]) -> dict[str, Any]:
    if "api_key" not in given:
        given["api_key"] = _exported_key() if Endpoint.parse(given["url"]).is_loopback else None
    return given


def _exported_key() -> str | None:
    """These variables guard this machine's own servers, so no other machine may be sent them."""
    if key := os.environ.get(keys.VLLM_VARIABLE):
        return key
    listed = os.environ.get(keys.LLAMA_VARIABLE)
    return keys.split(listed, keys.LLAMA_VARIABLE)[0] if listed else None
