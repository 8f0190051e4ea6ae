"""Qwen3-Coder's calls: `<tool_call><function=f><parameter=k>v</parameter></function></tool_call>`.

Each tag stands on a line of its own, so the line break on either side of a value is not part of it.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial

from leadout.chat.conversation import NAME_CHARACTER, Tool, ToolCall
from leadout.chat.scanner import Reading, Scanner, Sink
from leadout.chat.tools.base import Emit, Rules
from leadout.chat.tools.schema import Parameters
from leadout.chat.tools.tagged import CallArguments, takes_any_keys, value_rule, written

CALL, CALL_END = "<tool_call>", "</tool_call>"
FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

_NAME = re.compile(NAME_CHARACTER + "*")
_KEY = re.compile(r"[^>\n]*")
_FOLLOWERS = (PARAMETER, FUNCTION_END, CALL_END)
_AFTER: Mapping[str, Sequence[str]] = {
    PARAMETER_END: _FOLLOWERS,
    FUNCTION_END: (CALL_END,),
    CALL_END: (),
}
_NEXT_PARAMETER = "\n" + PARAMETER
_VALUE_ENDS = (*(lead + tag for tag in _AFTER for lead in ("\n", "")), _NEXT_PARAMETER)


class QwenXmlFormat:
    # The models often leave out the outer tag.
    openers = (CALL, FUNCTION)
    tags = (CALL, CALL_END)

    def read(self, scanner: Scanner, tools: Mapping[str, Parameters], emit: Emit) -> Reading[bool]:
        is_wrapped = yield from scanner.accept(CALL)
        if not (yield from scanner.expect(FUNCTION)):
            return False
        name = yield from scanner.span(_NAME)
        if not name or not (is_wrapped or name in tools) or not (yield from scanner.accept(">")):
            return False
        if not (tag := (yield from scanner.expect(*_FOLLOWERS))):
            return False
        arguments = CallArguments(name, tools, emit)
        while tag == PARAMETER:
            key = yield from scanner.span(_KEY)
            if not (yield from scanner.accept(">")) and scanner.exhausted:
                return False
            yield from scanner.accept("\n")
            tag = yield from arguments.read(key.strip(), partial(_read_value, scanner, arguments))
        if tag is None:
            return False
        arguments.end()
        if tag == FUNCTION_END:
            yield from scanner.expect(CALL_END)
        return True

    def write(self, calls: Sequence[ToolCall]) -> str:
        lines = []
        for call in calls:
            lines += [CALL, f"{FUNCTION}{call.name}>"]
            for key, value in call.arguments.items():
                lines += [f"{PARAMETER}{key}>", written(value), PARAMETER_END]
            lines += [FUNCTION_END, CALL_END]
        return "\n".join(lines)

    def constrain(self, rules: Rules, tools: Sequence[Tool], *, parallel: bool) -> str:
        heads = (rules.text(f"\n{FUNCTION}{tool.name}>") for tool in tools)
        options = " | ".join(
            f"{head} {_arguments_rule(rules, tool)}"
            for head, tool in zip(heads, tools, strict=True)
        )
        closing = rules.text(f"\n{FUNCTION_END}\n")
        call = rules.rule(f"{rules.tag(CALL)} ({options}) {closing} {rules.tag(CALL_END)}")
        return rf'{call} ("\n" {call})*' if parallel else call


def _read_value(scanner: Scanner, arguments: CallArguments, sink: Sink) -> Reading[str | None]:
    """Nothing is escaped, so a tag counts only if what follows it agrees."""
    while tag := (yield from scanner.until(_VALUE_ENDS, sink, due=True)):
        if tag == _NEXT_PARAMETER:
            if arguments.lacks((yield from scanner.peek_after(tag, _NAME))):
                return (yield from scanner.expect(PARAMETER))
            sink(scanner.take(len(tag)))
            continue
        closing = scanner.take(len(tag)) + (yield from scanner.space())
        if following := (yield from scanner.expect(*_AFTER[tag.lstrip()])):
            return following
        if scanner.exhausted:
            return None if scanner.cut_short else CALL_END
        # Its last line break may belong to the next closing tag.
        kept = closing.removesuffix("\n")
        scanner.put_back(closing[len(kept) :])
        sink(kept)
    return None


def _arguments_rule(rules: Rules, tool: Tool) -> str:
    parameters, end = Parameters(tool.parameters), "\n" + PARAMETER_END
    arguments = []
    for key, schema, required in parameters.members():
        head, value = (
            rules.text(f"\n{PARAMETER}{key}>\n"),
            value_rule(rules, parameters, schema, end),
        )
        arguments.append(f"({head} {value})" + ("" if required else "?"))
    if not arguments and takes_any_keys(tool.parameters):
        head, key = rules.text(f"\n{PARAMETER}"), rules.text_before(">\n", r"[^>\n]+")
        return f"({head} {key} {rules.text_before(end)})*"
    return " ".join(arguments)
