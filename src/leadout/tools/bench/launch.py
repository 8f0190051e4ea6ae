"""A server's command line: without its secrets, and read for the leaderboard's engine flags."""

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from leadout.tools.bench.reply import decode
from leadout.tools.bench.text import MASK, SECRET_NAME, masked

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
_FLAG = re.compile(r"--?[A-Za-z]")
_ASSIGNMENT = re.compile(r"([\w.-]+)=(.*)", re.DOTALL)
_FRACTION = re.compile(r"\.[0-9]+")


def without_secrets(words: Sequence[str], secrets: Sequence[str]) -> str:
    """A line for a shell, with `~` for the home folder, whose name is often the user's."""
    clean: list[str] = []
    in_secret = False
    for word in words:
        # A key may itself start with a dash, so only a known shape ends the first value.
        first_value = in_secret and clean[-1] != MASK
        if in_secret and not (word.startswith("--") or (_FLAG.match(word) and not first_value)):
            clean.append(MASK)
            continue
        in_secret = bool(_FLAG.match(word) and "=" not in word and SECRET_NAME.search(word))
        clean.append(_value(word, secrets))
    return shlex.join(clean)


def _value(word: str, secrets: Sequence[str]) -> str:
    if assignment := _ASSIGNMENT.fullmatch(word):
        name, value = assignment.groups()
        hidden = MASK if SECRET_NAME.search(name) else _value(value, secrets)
        return str(masked(f"{name}={hidden}", secrets))
    if word.lstrip().startswith("{"):
        with suppress(ValueError):
            word = json.dumps(masked(decode(word.encode())), separators=(",", ":"))
    elif any(character.isspace() for character in word):  # a command within, as after `sh -c`
        try:
            inner = shlex.split(word)
        except ValueError:
            inner = word.split()
        if inner != [word] and MASK in (hidden := without_secrets(inner, secrets)):
            word = hidden
    home = str(Path.home()).rstrip("/")
    word = re.sub(rf"(?<![\w/.-]){re.escape(home)}/", "~/", word) if home else word
    return str(masked(word, secrets))


def settings(command: str) -> dict[str, str]:
    """Each flag's last value, by its name without dashes. JSON objects give dotted names."""
    words = [part for word in shlex.split(command) for part in _split(word)]
    found = {}
    for word, following in zip(words, [*words[1:], "-x"], strict=False):
        if not _FLAG.match(word):
            continue
        name, value = _normal(word), "" if _FLAG.match(following) else following
        found[name] = f"0{value}" if _FRACTION.fullmatch(value) else value
        with suppress(ValueError, AttributeError):
            members = decode(value.encode()).items()
            found |= {f"{name}.{_normal(key)}": str(item) for key, item in members if item}
    return found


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
    return word.split("=", 1) if _FLAG.match(word) else [word]


def _normal(name: str) -> str:
    return name.lstrip("-").replace("_", "-")
