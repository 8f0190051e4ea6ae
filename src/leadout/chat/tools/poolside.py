"""Laguna's calls: `<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`."""

import re
from collections.abc import Container, Mapping, Sequence

from leadout.chat.conversation import NAME_CHARACTER, Tool, ToolCall
from leadout.chat.scanner import Reading, Scanner
from leadout.chat.tools.base import Emit, Rules
from leadout.chat.tools.schema import Parameters
from leadout.chat.tools.tagged import CALL, CALL_END, Key, Markup, TaggedCall
from leadout.chat.tools.tagged_rules import tagged_arguments
from leadout.chat.tools.values import written

KEY, KEY_END = "<arg_key>", "</arg_key>"
VALUE, VALUE_END = "<arg_value>", "</arg_value>"

_NAME = re.compile(NAME_CHARACTER + "*")
_KEY = re.compile(r"[^<\n]*")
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
        return (yield from TaggedCall(scanner, _MARKUP, name, tools, emit).read(tag)) is not None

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


def _read_key(scanner: Scanner) -> Reading[Key | None]:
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
        return None
    return Key("".join(key), is_sound=tag == VALUE)


def _read_sound_key(scanner: Scanner) -> Reading[str | None]:
    key = yield from scanner.span(_KEY)
    is_sound = (yield from scanner.accept(KEY_END)) and (yield from scanner.expect(VALUE))
    return key if is_sound else None


def _ends_call(scanner: Scanner, closing: str, tools: Container[str]) -> Reading[bool]:
    """Either closing tag does, before another call."""
    return bool((yield from scanner.expect(CALL))) and (yield from scanner.span(_NAME)) in tools


_MARKUP = Markup(
    key=KEY,
    value_end=VALUE_END,
    last=CALL_END,
    stops=(VALUE_END, KEY, CALL_END),
    read_key=_read_key,
    read_sound_key=_read_sound_key,
    ends_call=_ends_call,
)


def _arguments_rule(rules: Rules, tool: Tool) -> str:
    opening = f"{rules.tag(KEY_END)} {_BREAK} {rules.tag(VALUE)}"
    return tagged_arguments(
        rules,
        tool,
        lambda key, value: f"{rules.tag(KEY)} {key} {opening} {value} {_BREAK}",
        any_key="/[^<]+/",
        value_end=VALUE_END,
    )
