"""Qwen3-Coder's calls: `<tool_call><function=f><parameter=k>v</parameter></function></tool_call>`.

Each tag stands on a line of its own, so the line break on either side of a value is not part of it.
"""

import re
from collections.abc import Container, Mapping, Sequence

from leadout.chat.conversation import NAME_CHARACTER, Tool, ToolCall
from leadout.chat.scanner import Reading, Scanner
from leadout.chat.tools.base import Emit, Rules
from leadout.chat.tools.schema import Parameters
from leadout.chat.tools.tagged import CALL, CALL_END, Key, Markup, TaggedCall
from leadout.chat.tools.tagged_rules import tagged_arguments
from leadout.chat.tools.values import written

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

_NAME = re.compile(NAME_CHARACTER + "*")
_KEY = re.compile(r"[^>\n]*")
_CLOSING_TAGS = (PARAMETER_END, FUNCTION_END, CALL_END)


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
        if not (tag := (yield from scanner.expect(PARAMETER, FUNCTION_END, CALL_END))):
            return False
        tag = yield from TaggedCall(scanner, _MARKUP, name, tools, emit).read(tag)
        if tag == FUNCTION_END:
            yield from scanner.expect(CALL_END)
        return tag is not None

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


def _read_key(scanner: Scanner) -> Reading[Key | None]:
    key = yield from scanner.span(_KEY)
    if not (bracket := (yield from scanner.accept(">"))) and scanner.exhausted:
        return None
    yield from scanner.accept("\n")
    return Key(key, is_sound=bool(bracket))


def _read_sound_key(scanner: Scanner) -> Reading[str | None]:
    key = yield from _read_key(scanner)
    return key.name if key and key.is_sound else None


def _ends_call(scanner: Scanner, closing: str, tools: Container[str]) -> Reading[bool]:
    """Either inner closing tag does, before the outer one."""
    return closing != CALL_END and bool((yield from scanner.expect(CALL_END)))


_MARKUP = Markup(
    key=PARAMETER,
    value_end=PARAMETER_END,
    last=FUNCTION_END,
    stops=(*(lead + tag for tag in _CLOSING_TAGS for lead in ("\n", "")), "\n" + PARAMETER),
    read_key=_read_key,
    read_sound_key=_read_sound_key,
    ends_call=_ends_call,
    # The template writes these with Jinja's `string` filter.
    constants={"True": "true", "False": "false", "None": "null"},
)


def _arguments_rule(rules: Rules, tool: Tool) -> str:
    before, after = rules.text("\n" + PARAMETER), rules.text(">\n")
    return tagged_arguments(
        rules,
        tool,
        lambda key, value: f"{before} {key} {after} {value}",
        any_key=r"/[^>\n]+/",
        value_end="\n" + PARAMETER_END,
    )
