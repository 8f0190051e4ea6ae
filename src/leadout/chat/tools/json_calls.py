"""Calls written as `{"name": ..., "arguments": {...}}`: Hermes's and Granite's."""

import json
import re
from collections.abc import Mapping, Sequence

from pydantic_core import from_json

from leadout.chat.conversation import Tool, ToolCall
from leadout.chat.parts import Part
from leadout.chat.scanner import Reading, Scanner, Sink
from leadout.chat.tools.base import Emit, Rules
from leadout.chat.tools.schema import Parameters

_SCALAR = re.compile(r"[\w.+-]*")
_STRUCTURE = re.compile(r'[\\"{}\[\]]')
_ARGUMENT_KEYS = ("arguments", "parameters")


class HermesFormat:
    """One object between each pair of tags, as Qwen writes them."""

    openers = ("<tool_call>",)
    tags = ("<tool_call>", "</tool_call>")

    def read(self, scanner: Scanner, tools: Mapping[str, Parameters], emit: Emit) -> Reading[bool]:
        if not (yield from _read_call(scanner, emit)):
            return False
        yield from scanner.expect("</tool_call>")
        return True

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"<tool_call>\n{_written(call)}\n</tool_call>" for call in calls)

    def constrain(self, rules: Rules, tools: Sequence[Tool], *, parallel: bool) -> str:
        opening, closing = map(rules.tag, self.tags)
        call = rules.rule(rf'{opening} "\n" {_call_rule(rules, tools)} "\n" {closing}')
        return rf'{call} ("\n" {call})*' if parallel else call


class GraniteFormat:
    """One tag, then a list of objects. The models write the tag in either spelling."""

    openers = tags = ("<|tool_call|>", "<tool_call>")

    def read(self, scanner: Scanner, tools: Mapping[str, Parameters], emit: Emit) -> Reading[bool]:
        if not (yield from scanner.expect("[")):
            return (yield from _read_call(scanner, emit))
        while (yield from _read_call(scanner, emit)):
            if (yield from scanner.expect(",", "]")) != ",":
                return True
        return False

    def write(self, calls: Sequence[ToolCall]) -> str:
        return f"{self.openers[0]}[{', '.join(map(_written, calls))}]"

    def constrain(self, rules: Rules, tools: Sequence[Tool], *, parallel: bool) -> str:
        call = _call_rule(rules, tools)
        more = f'(", " {call})*' if parallel else ""
        return f'{rules.tag(self.openers[0])} "[" {call} {more} "]"'


def _read_call(scanner: Scanner, emit: Emit) -> Reading[bool]:
    """Read one object. Arguments that follow the name are passed on as they arrive."""
    if not (yield from scanner.expect("{")):
        return False
    name: str | None = None
    held: str | None = None
    sent = False
    separator: str | None = ","
    while separator == ",":
        key = _string((yield from _collect_value(scanner)))
        if key is None or not (yield from scanner.expect(":")):
            return False
        yield from scanner.space()
        wanted = key in _ARGUMENT_KEYS and held is None and not sent
        if wanted and name and (yield from scanner.peek("{")):
            sent = yield from _read_value(scanner, lambda text: emit(Part("arguments", text)))
            if not sent:
                return False
        elif (value := (yield from _collect_value(scanner))) is None:
            return False
        elif wanted:
            # Some models encode the arguments twice, as OpenAI's API does.
            held = value if value.startswith("{") else _string(value)
        elif key == "name" and not name and (name := _string(value)):
            emit(Part("call", name))
        separator = yield from scanner.expect(",", "}")
    if not name or not (separator or sent):
        return False
    if not sent:
        emit(Part("arguments", held or "{}"))
    emit(Part("call_end"))
    return True


def _collect_value(scanner: Scanner) -> Reading[str | None]:
    pieces: list[str] = []
    yield from scanner.space()
    return "".join(pieces) if (yield from _read_value(scanner, pieces.append)) else None


def _read_value(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """Pass on the text of one JSON value, and say whether it was whole."""
    if not (yield from scanner.peek("{", "[", '"')):
        sink(scalar := (yield from scanner.span(_SCALAR)))
        return bool(scalar)
    depth, quoted = 0, False
    # The place in the unread text of a character that a backslash has escaped.
    escaped = -1
    while True:
        for match in _STRUCTURE.finditer(scanner.unread):
            character = match.group()
            if match.start() == escaped:
                continue
            if character == "\\":
                escaped = match.end()
            elif character == '"':
                quoted = not quoted
            elif not quoted:
                depth += 1 if character in "{[" else -1
            if depth == 0 and not quoted:
                sink(scanner.take(match.end()))
                return True
        escaped -= len(scanner.unread)
        if scanner.unread:
            sink(scanner.take(len(scanner.unread)))
        if scanner.ended:
            return False
        yield


def _string(text: str | None) -> str | None:
    try:
        value = from_json(text or "")
    except ValueError:
        return None
    return value if isinstance(value, str) else None


def _written(call: ToolCall) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


def _call_rule(rules: Rules, tools: Sequence[Tool]) -> str:
    options = []
    for tool in tools:
        head = rules.text(f'{{"name": "{tool.name}", "arguments": ')
        # JSON Schema allows undeclared keys by default, but a function does not take them.
        closed = not tool.parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        schema = {"additionalProperties": not closed, **tool.parameters, "type": "object"}
        options.append(f'{head} {rules.json(schema)} "}}"')
    return rules.rule(" | ".join(options))
