"""Calls written as `{"name": ..., "arguments": {...}}`: Hermes's and Granite's."""

import json
import re
from collections.abc import Mapping, Sequence

from pydantic_core import from_json

from leadout.chat.conversation import Tool, ToolCall
from leadout.chat.parts import Part
from leadout.chat.scanner import Reading, Scanner, Sink
from leadout.chat.tools.base import Emit, Rules
from leadout.chat.tools.json_rules import JsonRules
from leadout.chat.tools.mending import JsonMender
from leadout.chat.tools.schema import Parameters

_SCALAR = re.compile(r"[\w.+-]*")
_STRUCTURE = re.compile(r'[\\"{}\[\]<]')
_CLOSERS = {"{": "}", "[": "]"}
_CALL_END = "</tool_call>"
_ARGUMENT_KEYS = ("arguments", "parameters")


class HermesFormat:
    """One object between each pair of tags, as Qwen writes them."""

    openers = ("<tool_call>",)
    tags = ("<tool_call>", _CALL_END)

    def read(self, scanner: Scanner, tools: Mapping[str, Parameters], emit: Emit) -> Reading[bool]:
        yield from scanner.accept(*self.openers)
        if not (yield from _read_call(scanner, emit)):
            return False
        yield from scanner.expect(_CALL_END)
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
        yield from scanner.accept(*self.openers)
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
            mender = JsonMender(lambda text: emit(Part("arguments", text)))
            sent = yield from _read_value(scanner, mender.add)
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
        JsonMender(lambda text: emit(Part("arguments", text))).add(held or "{}")
    emit(Part("call_end"))
    return True


def _collect_value(scanner: Scanner) -> Reading[str | None]:
    pieces: list[str] = []
    yield from scanner.space()
    return "".join(pieces) if (yield from _read_value(scanner, pieces.append)) else None


def _read_value(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """Pass on the text of one JSON value, and say whether it was whole.

    Brackets that the model leaves open are closed where it ends the call or its turn. A string is
    not, since the brackets that were meant to follow it would become part of it.
    """
    if not (yield from scanner.peek("{", "[", '"')):
        sink(scalar := (yield from scanner.span(_SCALAR)))
        return bool(scalar)
    closers: list[str] = []
    quoted = False
    # The place in the unread text of a character that a backslash has escaped.
    escaped = -1
    while True:
        length = len(scanner.unread)
        for match in _STRUCTURE.finditer(scanner.unread):
            character = match.group()
            if match.start() == escaped:
                continue
            if character == "\\":
                escaped = match.end()
            elif character == '"':
                quoted = not quoted
            elif quoted:
                continue
            elif character == "<":
                length = match.start()
                break
            elif character in _CLOSERS:
                closers.append(_CLOSERS[character])
            else:
                closers.pop()
            if not closers and not quoted:
                sink(scanner.take(match.end()))
                return True
        escaped -= length
        sink(scanner.take(length))
        if scanner.exhausted and (quoted or scanner.cut_short):
            return False
        if scanner.exhausted or (scanner.unread and (yield from scanner.peek(_CALL_END))):
            sink("".join(reversed(closers)))
            return True
        if scanner.unread:
            sink(scanner.take(1))
        else:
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
        arguments = JsonRules(rules, Parameters(tool.parameters)).arguments()
        options.append(f'{head} {arguments} "}}"')
    return rules.rule(" | ".join(options))
