"""A server's command line, read for the leaderboard's engine flags."""

import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from leadout.tools.bench.reply import decode
from leadout.tools.bench.text import MASK

# The leaderboard's name, how to read the value, and the spellings of vLLM and llama-server.
_ENGINE_FLAGS: Mapping[str, tuple[Callable[[str], Any], str]] = {
    "tensorParallel": (int, "tensor-parallel-size tp"),
    "kvCacheDtype": (str, "kv-cache-dtype cache-type-k ctk"),
    "gpuMemUtil": (lambda text: float(decode(text.encode())), "gpu-memory-utilization"),
    "maxRunningSeqs": (int, "max-num-seqs"),
    "numParallel": (int, "parallel np"),
    "gpuLayers": (int, "gpu-layers n-gpu-layers ngl"),
    "specMethod": (str, "speculative-config.method spec-type"),
    "specDraftModel": (str, "speculative-config.model spec-draft-model model-draft md"),
    "specNumTokens": (int, "speculative-config.num-speculative-tokens spec-draft-n-max draft-max"),
}
FLAG = re.compile(r"--?[A-Za-z]")
_FRACTION = re.compile(r"\.[0-9]+")


def settings(command: str) -> dict[str, str]:
    """Each flag's last value, by its name without dashes. JSON objects give dotted names."""
    words = [part for word in shlex.split(command) for part in _split(word)]
    found = {}
    for word, following in zip(words, [*words[1:], "-x"], strict=False):
        if not FLAG.match(word):
            continue
        name, value = normal(word), "" if FLAG.match(following) else following
        found[name] = f"0{value}" if _FRACTION.fullmatch(value) else value
        with suppress(ValueError, AttributeError):
            members = decode(value.encode()).items()
            found |= {f"{name}.{normal(key)}": str(item) for key, item in members if item}
    return {name: "" if value == MASK else value for name, value in found.items()}


def engine_flags(command: str) -> dict[str, Any]:
    """Only what the command says. A default that it leaves in force is not guessed."""
    given = settings(command)
    flags: dict[str, Any] = {"commandSnippet": command}
    for name, (read, spellings) in _ENGINE_FLAGS.items():
        for spelling in filter(given.get, spellings.split()):
            with suppress(ValueError, TypeError, OverflowError):
                flags[name] = read(given[spelling])
    for switch, value in (("enable-prefix-caching", True), ("no-enable-prefix-caching", False)):
        if switch in given:
            flags["prefixCaching"] = value
    return flags


def _split(word: str) -> list[str]:
    return word.split("=", 1) if FLAG.match(word) else [word]


def normal(name: str) -> str:
    return name.lstrip("-").replace("_", "-")
