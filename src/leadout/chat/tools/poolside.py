"""Laguna's calls: `<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`."""

import re
from collections.abc import Container, Mapping, Sequence
from functools import partial

from leadout.chat.conversation import NAME_CHARACTER, Tool, ToolCall
from leadout.chat.scanner import Reading, Scanner, Sink
from leadout.chat.tools.base import Emit, Rules
from leadout.chat.tools.schema import Parameters
from leadout.chat.tools.tagged import CallArguments, takes_any_keys, value_rule, written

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
        yield from scanner.accept(CALL)
        yield from scanner.space()
        name = yield from scanner.span(_NAME)
        tag = yield from scanner.expect(KEY, CALL_END)
        if not name or not tag:
            return False
        arguments = CallArguments(name, tools, emit)
        while tag == KEY:
            tag = yield from _read_argument(scanner, arguments, tools)
        if tag is None:
            return False
        arguments.end()
        return True

    def write(self, calls: Sequence[ToolCall]) -> str:
        pieces = []
        for call in calls:
            pieces += [CALL, call.name]
            for key, value in call.arguments.items():
                pieces += [KEY, key, KEY_END, VALUE, written(value), VALUE_END]
            pieces.append(CALL_END)
        return "".join(pieces)

    def constrain(self, rules: Rules, tools: Sequence[Tool], *, parallel: bool) -> str:
        options = " | ".join(
            f"{rules.text(tool.name)} {_BREAK} {_arguments_rule(rules, tool)}" for tool in tools
        )
        call = rules.rule(f"{rules.tag(CALL)} ({options}) {rules.tag(CALL_END)}")
        return f"{call} ({_BREAK} {call})*" if parallel else call


def _read_argument(
    scanner: Scanner, arguments: CallArguments, tools: Container[str]
) -> Reading[str | None]:
    """Read from a key to the tag after its value, and return that tag."""
    key: list[str] = []
    yield from scanner.until((KEY_END, VALUE, CALL_END), key.append)
    yield from scanner.accept(KEY_END)
    between: list[str] = []
    tag = yield from scanner.until((VALUE, VALUE_END, KEY, CALL_END), between.append)
    if tag == VALUE:
        scanner.take(len(VALUE))
    elif tag == VALUE_END or (tag and "".join(between).strip()):
        scanner.put_back("".join(between).removeprefix("\n"))  # the value lacks its opening tag
    else:
        return (yield from scanner.accept(KEY, CALL_END))
    read_value = partial(_read_value, scanner, arguments, tools)
    return (yield from arguments.read("".join(key).strip(), read_value))


def _read_value(
    scanner: Scanner, arguments: CallArguments, tools: Container[str], sink: Sink
) -> Reading[str | None]:
    """Nothing is escaped, so a tag counts only if what follows it agrees."""
    while tag := (yield from scanner.until((VALUE_END, KEY, CALL_END), sink, due=True)):
        if tag == KEY:
            if arguments.lacks((yield from scanner.peek_after(KEY, _NAME))):
                return (yield from scanner.accept(KEY))
            sink(scanner.take(len(KEY)))
            continue
        closing = scanner.take(len(tag)) + (yield from scanner.space())
        if tag == VALUE_END and (following := (yield from scanner.expect(KEY, CALL_END))):
            return following
        if scanner.exhausted:
            # A model that ends its turn here has left out nothing but one closing tag.
            return None if scanner.cut_short else CALL_END
        if (yield from scanner.peek_after(CALL, _NAME)) in tools:
            return CALL_END
        sink(closing)
    return None


def _arguments_rule(rules: Rules, tool: Tool) -> str:
    parameters = Parameters(tool.parameters)
    opening = f"{_BREAK} {rules.tag(VALUE)}"
    arguments = [
        f"({rules.tag(KEY)} {rules.text(key)} {rules.tag(KEY_END)} {opening} "
        f"{value_rule(rules, parameters, schema, VALUE_END)} {_BREAK})" + ("" if required else "?")
        for key, schema, required in parameters.members()
    ]
    if not arguments and takes_any_keys(tool.parameters):
        key, value = rules.text_before(KEY_END, "[^<]+"), rules.text_before(VALUE_END)
        return f"({rules.tag(KEY)} {key} {opening} {value} {_BREAK})*"
    return " ".join(arguments)
