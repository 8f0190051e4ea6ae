"""What may be published of a command or a request: only settings that are known to be harmless.

A secret can stand under any name, or look like a flag itself, so an unknown name goes as well.
"""

import json
import re
import shlex
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from leadout.tools.bench.launch import FLAG, normal
from leadout.tools.bench.reply import decode
from leadout.tools.bench.text import MASK, masked

_PROGRAM = re.compile(r"leadout|vllm|sglang|llama-server|python[0-9.]*|docker|podman|run|serve")
_FIGURE = re.compile(
    r"-?[0-9.,]+(e-?[0-9]+|[kmgt]i?b?)?|on|off|auto|all|none|true|false", re.IGNORECASE
)


class Harmless:
    def __init__(self, secrets: Sequence[str] = ()) -> None:
        """`secrets` are masked even under a harmless name."""
        table = tomllib.loads((files("leadout.tools.bench") / "harmless.toml").read_text("utf-8"))
        self._kinds = {name: kind for kind, names in table.items() for name in names.split()}
        self._secrets = secrets

    def command(self, words: Sequence[str]) -> str:
        """A line for a shell, with one mask for each run of words that is left out."""
        kept: list[str] = []
        for word in self._words(words):
            if word != MASK or kept[-1:] != [MASK]:
                kept.append(word)
        return shlex.join(kept)

    def members(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """A JSON object, with one masked member for all that are left out."""
        kept: dict[str, Any] = {}
        for name, value in fields.items():
            kind = self._kind(name)
            if kind == "objects" and isinstance(value, dict):
                kept[name] = self.members(value)
            elif kind and isinstance(value, str):
                kept[name] = self._value(kind, value)
            elif kind and _is_figures(value):
                kept[name] = value
            else:
                kept[MASK] = MASK
        return kept

    def _words(self, words: Sequence[str]) -> Iterator[str]:
        # The kind of value that the last word has made room for.
        awaited = None
        for word in words:
            kind, awaited = awaited, None
            if FLAG.match(word):
                name, equals, value = word.partition("=")
                if not (kind := self._kind(name)):
                    yield MASK
                elif equals:
                    yield f"{name}={self._value(kind, value)}"
                else:
                    yield word
                    awaited = kind
            elif kind and (value := self._value(kind, word)) != MASK:
                yield value
            elif _PROGRAM.fullmatch(program := Path(word).name):
                yield program
                awaited = "names" if word == "serve" else None
            else:
                yield MASK

    def _kind(self, name: str) -> str | None:
        """A dotted name is a member of an object."""
        *parents, last = normal(name).split(".")
        if any(self._kinds.get(parent) != "objects" for parent in parents):
            return None
        return self._kinds.get(last.removeprefix("no-"))

    def _value(self, kind: str, text: str) -> str:
        if kind == "figures":
            return str(masked(text, self._secrets)) if _FIGURE.fullmatch(text) else MASK
        if kind == "objects":
            return self._object(text)
        # Any part of an address may be what grants access.
        if "://" in text:
            return MASK
        # The home folder's name is often the user's.
        home = str(Path.home()).rstrip("/")
        text = re.sub(rf"^{re.escape(home)}/", "~/", text) if home else text
        return str(masked(text, self._secrets))

    def _object(self, text: str) -> str:
        try:
            fields = decode(text.encode())
        except ValueError:
            return MASK
        if not isinstance(fields, dict):
            return MASK
        return json.dumps(self.members(fields), separators=(",", ":"))


def _is_figures(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(item is None or isinstance(item, int | float) for item in items)
