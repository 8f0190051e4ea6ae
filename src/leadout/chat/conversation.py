"""A conversation as every protocol describes it, and as templates expect it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any, Literal

from leadout.chat.json_text import parse_json
from leadout.errors import RequestError

Role = Literal["system", "user", "assistant", "tool"]

# Every call format can write a name made of these, and read it back, without escaping.
NAME_CHARACTER = r'[^\s<>"\\]'
_TOOL_NAME = re.compile(NAME_CHARACTER + "{1,256}")
FREEFORM_KEY = "input"
# Claude Code opens its system prompt with this line, and proxies carry it into the other APIs.
# Some versions change it on every request, so that no prefix would ever be cached.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:.*\n?")


@dataclass(frozen=True)
class Tool:
    """A function, as OpenAI defines one. Templates print it, so the order of its keys is kept."""

    definition: Mapping[str, Any]
    # It is not listed at the head of the prompt. The message that loads it shows its definition.
    deferred: bool = False
    # Its client takes plain text, which the model writes as the one argument `FREEFORM_KEY`.
    freeform: bool = False

    def __post_init__(self) -> None:
        name = self.definition.get("name")
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
            raise RequestError(
                "a tool's name needs 1 to 256 characters, without spaces, quotes, backslashes "
                f"or angle brackets; got {name!r:.80}"
            )
        if not isinstance(self.definition.get("parameters"), Mapping | None):
            raise RequestError(f"the parameters of tool {name!r} must be a JSON schema object")

    @classmethod
    def of(
        cls,
        name: str,
        description: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        *,
        strict: bool = False,
    ) -> "Tool":
        given = {"description": description, "parameters": parameters, "strict": strict or None}
        return cls({"name": name, **{k: v for k, v in given.items() if v is not None}})

    @classmethod
    def of_text(cls, name: str, description: str | None, grammar: str | None) -> "Tool":
        """What OpenAI calls a custom tool. Its grammar is shown to the model, and not enforced."""
        about = "The tool's input, as plain text."
        about += f" It must follow this grammar:\n{grammar}" if grammar else ""
        parameters = {
            "type": "object",
            "properties": {FREEFORM_KEY: {"type": "string", "description": about}},
            "required": [FREEFORM_KEY],
        }
        return replace(cls.of(name, description, parameters), freeform=True)

    @property
    def name(self) -> str:
        return str(self.definition["name"])

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self.definition.get("parameters") or {}

    def completed(self) -> "Tool":
        """With the fields that OpenAI's API leaves optional, and some templates do not."""
        parameters = {"type": "object", "properties": {}, **self.parameters}
        description = self.definition.get("description") or ""
        filled = {**self.definition, "description": description, "parameters": parameters}
        return replace(self, definition=filled)

    def for_template(self) -> dict[str, Any]:
        return {"type": "function", "function": self.definition}


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    # The tools that may be called; all of them if empty.
    names: Sequence[str] = ()
    parallel: bool = True


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    calls: Sequence[ToolCall] = ()
    # The id of the call that a tool message answers.
    answers: str | None = None
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.reasoning is not None:
            fields["reasoning"] = fields["reasoning_content"] = self.reasoning
        if self.calls:
            fields["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.calls
            ]
        if self.answers is not None:
            fields["tool_call_id"] = self.answers
        if self.name is not None:
            fields["name"] = self.name
        return fields


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    # What follows the last message: a new assistant turn, more of that message, or nothing.
    ending: Literal["reply", "continue", "closed"] = "reply"

    def __post_init__(self) -> None:
        if not self.messages:
            raise RequestError("the conversation needs at least one message")
        declared = {tool.name for tool in self.tools}
        for name in self.tool_choice.names:
            if name not in declared:
                raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools")
        if self.tool_choice.mode == "required" and not self.tools:
            raise RequestError("tool_choice demands a call, but the request has no function tools")

    @property
    def callable_tools(self) -> list[Tool]:
        choice = self.tool_choice
        if choice.mode == "none":
            return []
        return [tool for tool in self.tools if not choice.names or tool.name in choice.names]

    def arranged(self) -> list[Message]:
        """The messages with one leading system message, and tool results in their calls' order.

        Templates give only the first system message its place beside the tools, and some print
        no ids, so that the model pairs results with calls by position alone.
        """
        said = list(_without_billing_lines(self.messages)) or [Message("user")]
        head = list(takewhile(lambda message: message.role == "system", said))
        system = "\n\n".join(message.content for message in head if message.content)
        arranged = [replace(head[0], content=system)] if head else []
        for role, run in groupby(said[len(head) :], lambda message: message.role):
            messages = list(run)
            if role == "tool" and arranged:
                order = {call.id: index for index, call in enumerate(arranged[-1].calls)}
                messages.sort(key=lambda message: order.get(message.answers or "", len(order)))
            arranged += messages
        return arranged


def _without_billing_lines(messages: Sequence[Message]) -> Iterator[Message]:
    """A message of nothing else goes too, since an empty one would mean "no system prompt"."""
    for message in messages:
        line = _BILLING_LINE.match(message.content) if message.role == "system" else None
        if not line:
            yield message
        elif rest := message.content[line.end() :]:
            yield replace(message, content=rest)


def decode_arguments(text: str) -> dict[str, Any]:
    """The arguments of a replayed call, or the whole ones of a call that was cut short.

    Clients replay whatever the model wrote, so refusing any text would end the conversation.
    """
    if not text.strip():
        return {}
    try:
        value = parse_json(text.encode(), allow_partial=True)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": text}
