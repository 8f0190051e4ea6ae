"""Laguna's calls: `<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`.

Strings are written raw and other values as JSON, so only the schema can tell them apart.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from leadout.chat.conversation import NAME_CHARACTER, Tool, ToolCall
from leadout.chat.parts import Part
from leadout.chat.scanner import Reading, Scanner, Sink, discard
from leadout.chat.tools.base import Emit, Rules
from leadout.chat.tools.schema import STRING, Parameters, listed_values, typed_json

CALL, CALL_END = "<tool_call>", "</tool_call>"
KEY, KEY_END = "<arg_key>", "</arg_key>"
VALUE, VALUE_END = "<arg_value>", "</arg_value>"

_NAME = re.compile(NAME_CHARACTER + "*")
# Older templates break the line after the name and after each tag.
_BREAK = r'"\n"?'


class PoolsideFormat:
    openers = (CALL,)
    tags = (CALL, CALL_END, KEY, KEY_END, VALUE, VALUE_END)

    def read(self, scanner: Scanner, tools: Mapping[str, Parameters], emit: Emit) -> Reading[bool]:
        yield from scanner.space()
        name = yield from scanner.span(_NAME)
        tag = yield from scanner.expect(KEY, CALL_END)
        if not name or not tag:
            return False
        emit(Part("call", name))
        emit(Part("arguments", "{"))
        parameters = tools.get(name) or Parameters({})
        keys: set[str] = set()
        while tag == KEY:
            tag = yield from _read_argument(scanner, parameters, keys, emit)
        if tag is None:
            return False
        emit(Part("arguments", "}"))
        emit(Part("call_end"))
        return True

    def write(self, calls: Sequence[ToolCall]) -> str:
        pieces = []
        for call in calls:
            pieces += [CALL, call.name]
            for key, value in call.arguments.items():
                pieces += [KEY, key, KEY_END, VALUE, _written(value), VALUE_END]
            pieces.append(CALL_END)
        return "".join(pieces)

    def constrain(self, rules: Rules, tools: Sequence[Tool], *, parallel: bool) -> str:
        options = " | ".join(
            f"{rules.text(tool.name)} {_BREAK} {_arguments_rule(rules, tool)}" for tool in tools
        )
        call = rules.rule(f"{rules.tag(CALL)} ({options}) {rules.tag(CALL_END)}")
        return f"{call} ({_BREAK} {call})*" if parallel else call


def _read_argument(
    scanner: Scanner, parameters: Parameters, keys: set[str], emit: Emit
) -> Reading[str | None]:
    """Read from a key to the tag after its value, and return that tag."""
    pieces: list[str] = []
    yield from scanner.until((KEY_END, VALUE, CALL_END), pieces.append)
    yield from scanner.until((VALUE, KEY, CALL_END), discard)
    if (tag := (yield from scanner.accept(VALUE, KEY, CALL_END))) != VALUE:
        return tag
    key = "".join(pieces).strip()
    if key in keys:  # the first value may have been sent already, so it is the one that stands
        return (yield from _read_value(scanner, discard))
    label = f"{', ' if keys else ''}{json.dumps(key, ensure_ascii=False)}: "
    keys.add(key)
    types = parameters.types(key)
    if types == STRING:
        emit(Part("arguments", label + '"'))
        tag = yield from _read_value(
            scanner,
            lambda text: emit(Part("arguments", json.dumps(text, ensure_ascii=False)[1:-1])),
        )
        if tag:
            emit(Part("arguments", '"'))
    else:
        pieces.clear()
        if tag := (yield from _read_value(scanner, pieces.append)):
            emit(Part("arguments", label + typed_json("".join(pieces), types)))
    return tag


def _read_value(scanner: Scanner, sink: Sink) -> Reading[str | None]:
    """Nothing is escaped, so a closing tag counts only if another argument or the end follows."""
    while (yield from scanner.until((VALUE_END,), sink, due=True)):
        closing = scanner.take(len(VALUE_END)) + (yield from scanner.space())
        if tag := (yield from scanner.expect(KEY, CALL_END)):
            return tag
        if scanner.exhausted:
            # A model that ends its turn here has left out nothing but the last tag.
            return None if scanner.cut_short else CALL_END
        sink(closing)
    return None


def _written(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _arguments_rule(rules: Rules, tool: Tool) -> str:
    parameters = Parameters(tool.parameters)
    opening = f"{_BREAK} {rules.tag(VALUE)}"
    arguments = [
        f"({rules.tag(KEY)} {rules.text(key)} {rules.tag(KEY_END)} {opening} "
        f"{_value_rule(rules, parameters, schema)} {_BREAK}){'' if required else '?'}"
        for key, schema, required in parameters.members()
    ]
    if not arguments and any(
        tool.parameters.get(keyword) for keyword in ("additionalProperties", "anyOf", "oneOf")
    ):
        key, value = rules.text_before(KEY_END, "[^<]+"), rules.text_before(VALUE_END)
        return f"({rules.tag(KEY)} {key} {opening} {value} {_BREAK})*"
    return " ".join(arguments)


def _value_rule(rules: Rules, parameters: Parameters, schema: Mapping[str, Any]) -> str:
    if "string" not in parameters.types_of(schema):
        return f"{rules.json(parameters.standalone(schema))} {rules.tag(VALUE_END)}"
    keywords = {key: value for node in parameters.conjuncts(schema) for key, value in node.items()}
    if values := listed_values(keywords):
        options = " | ".join(rules.text(_written(value)) for value in values)
        return f"({options}) {rules.tag(VALUE_END)}"
    # The value is raw text, and these are written for JSON strings, in another dialect.
    rules.skipped |= keywords.keys() & {"pattern", "format"}
    low, high = (
        bound if type(bound := keywords.get(name)) is int else default
        for name, default in (("minLength", 0), ("maxLength", ""))
    )
    return rules.text_before(VALUE_END, f".{{{low},{high}}}")
