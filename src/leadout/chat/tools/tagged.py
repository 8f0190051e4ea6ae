"""What the formats share that write each argument between tags.

Strings are written raw and other values as JSON, so only the schema can tell them apart.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from leadout.chat.parts import Part
from leadout.chat.scanner import Reading, Sink, discard
from leadout.chat.tools.base import Emit, Rules
from leadout.chat.tools.schema import STRING, Parameters, listed_values, typed_json

# Passes a value to a sink. Returns the tag that follows it, or `None` if the value was cut short.
ReadValue = Callable[[Sink], Reading[str | None]]


class CallArguments:
    """One call, emitted as JSON while it is read."""

    def __init__(self, name: str, tools: Mapping[str, Parameters], emit: Emit) -> None:
        self._parameters = tools.get(name) or Parameters({})
        self._emit = emit
        self._keys: set[str] = set()
        emit(Part("call", name))
        self._write("{")

    def lacks(self, key: str | None) -> bool:
        """Whether the tool declares this argument, and the call has not given it yet."""
        return key not in self._keys and key in self._parameters.keys

    def read(self, key: str, read_value: ReadValue) -> Reading[str | None]:
        if key in self._keys:  # the first value may have been sent, so it is the one that stands
            return (yield from read_value(discard))
        label = f"{', ' if self._keys else ''}{json.dumps(key, ensure_ascii=False)}: "
        self._keys.add(key)
        types = self._parameters.types(key)
        if types == STRING:
            self._write(label + '"')
            if tag := (yield from read_value(self._write_characters)):
                self._write('"')
        else:
            pieces: list[str] = []
            if tag := (yield from read_value(pieces.append)):
                self._write(label + typed_json("".join(pieces), types))
        return tag

    def end(self) -> None:
        self._write("}")
        self._emit(Part("call_end"))

    def _write_characters(self, text: str) -> None:
        self._write(json.dumps(text, ensure_ascii=False)[1:-1])

    def _write(self, text: str) -> None:
        self._emit(Part("arguments", text))


def written(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def takes_any_keys(schema: Mapping[str, Any]) -> bool:
    """Of a tool that declares no argument."""
    return any(schema.get(keyword) for keyword in ("anyOf", "oneOf")) or (
        schema.get("additionalProperties", False) is not False
    )


def value_rule(rules: Rules, parameters: Parameters, schema: Mapping[str, Any], end: str) -> str:
    """An expression for one value and the tag that ends it."""
    if "string" not in parameters.types_of(schema):
        return f"{rules.json(parameters.standalone(schema))} {rules.tag(end)}"
    keywords = {key: value for node in parameters.conjuncts(schema) for key, value in node.items()}
    if values := listed_values(keywords):
        options = " | ".join(rules.text(written(value)) for value in values)
        return f"({options}) {rules.tag(end)}"
    # The value is raw text, and these are written for JSON strings, in another dialect.
    rules.skipped |= keywords.keys() & {"pattern", "format"}
    low, high = (
        bound if type(bound := keywords.get(name)) is int else default
        for name, default in (("minLength", 0), ("maxLength", ""))
    )
    return rules.text_before(end, f".{{{low},{high}}}")
