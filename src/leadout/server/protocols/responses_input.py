"""The tools and the input items of OpenAI's Responses API."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, Literal

from pydantic import Field, model_validator

from leadout.chat.conversation import FREEFORM_KEY, Message, Tool, ToolCall
from leadout.errors import RequestError
from leadout.server.limits import MAX_TOOLS
from leadout.server.protocols.base import Fields
from leadout.server.protocols.encrypted import decrypted
from leadout.server.protocols.history import Arguments, Content, History
from leadout.server.protocols.options import Pattern, Schema, Tools

# The types of item that are read as they are, each with the fields that it has.
_FIELDS: Mapping[str, set[str]] = {
    "message": {"role", "content"},
    "reasoning": {"content", "summary", "encrypted_content"},
    "function_call": {"call_id", "name", "namespace", "arguments"},
    "function_call_output": {"call_id", "name", "namespace", "output"},
    "tool_search_output": {"call_id", "execution", "tools"},
    "additional_tools": {"role", "tools"},
}


class Named(Fields):
    name: str = ""
    namespace: str = ""

    @property
    def full_name(self) -> str:
        """The model sees one flat list of tools."""
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class InputFormat(Fields):
    definition: Pattern | None = None


class ResponsesTool(Named):
    type: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    defer_loading: bool = False
    format: InputFormat | None = None
    execution: str = "server"
    tools: Tools["ResponsesTool"] = ()

    @property
    def is_hosted(self) -> bool:
        if self.type == "tool_search":
            return self.execution != "client"
        return self.type not in ("function", "custom", "namespace")

    @property
    def model_name(self) -> str:
        return self.type if self.type == "tool_search" else self.full_name

    def tool(self) -> Tool:
        if self.type == "custom":
            grammar = self.format.definition if self.format else None
            return Tool.of_text(self.model_name, self.description, grammar)
        return Tool.of(self.model_name, self.description, self.parameters, strict=self.strict)


class Item(Named):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ()
    summary: Content = ()
    encrypted_content: Any = None
    call_id: str = ""
    arguments: Arguments = Field(default_factory=dict)
    output: Content = ()
    execution: str = ""
    tools: Tools[ResponsesTool] = ()

    @model_validator(mode="before")
    @classmethod
    def _as_a_known_item(cls, data: object) -> object:
        """Every call that a client ran is read as a function's. Of the rest, the type is kept."""
        match data:
            case {"type": str(kind)} if kind in _FIELDS:
                return data
            case {"type": "custom_tool_call", **call}:
                arguments = {FREEFORM_KEY: call.pop("input", None) or ""}
                return {**call, "type": "function_call", "arguments": arguments}
            case {"type": str(kind), "call_id": str(call_id), **call} if kind.endswith("_call"):
                given = call.get("arguments") or call.get("action") or call.get("operation")
                function = {"name": kind.removesuffix("_call"), "arguments": given or {}}
                read = {"type": "function_call", "call_id": call_id, **function}
                return _undeclared(call, "action", "operation") | read
            case {"type": str(kind), **result} if kind.endswith("_call_output"):
                answers = result.get("call_id") or result.get("id") or ""
                output = result.get("output") or result.get("status") or ""
                read = {"type": "function_call_output", "call_id": answers, "output": output}
                return _undeclared(result) | read
            case {"type": str(kind)}:
                return {"type": kind}
            case {"id": str(), **others} if not others.keys() & {"role", "content"}:
                return {"type": "item_reference"}
        return data

    def misplaced(self) -> Iterable[str]:
        return self.model_fields_set - _FIELDS.get(self.type, set())


def _undeclared(item: Mapping[object, object], *read: str) -> dict[object, object]:
    """They are passed on only to be named, so they must not be validated as an `Item`'s."""
    return {k: v for k, v in item.items() if k not in Item.model_fields and k not in read}


class Input:
    """The messages and tools of one request."""

    def __init__(self, tools: Sequence[ResponsesTool], items: Sequence[Item]) -> None:
        self.messages: list[Message] = []
        # Each tool as its client declared it, by the model's name for it.
        self.declared: dict[str, ResponsesTool] = {}
        self._hosted: set[str] = set()
        # Tools that come before the conversation's first turn belong at the head of the prompt.
        head = takewhile(_precedes_the_turns, items)
        opening = [item for item in head if item.type == "additional_tools"]
        listed = list(self._declare([*tools, *(tool for item in opening for tool in item.tools)]))
        if len(listed) > MAX_TOOLS:
            raise RequestError(f"the namespaces hold more than {MAX_TOOLS} tools")
        # Without a search, a tool that was kept back could never be found.
        can_search = any(tool.type == "tool_search" for tool in listed)
        self._history = History(
            replace(tool.tool(), deferred=can_search and tool.defer_loading) for tool in listed
        )
        read = set(map(id, opening))
        for before, item in zip([None, *items], items, strict=False):
            if id(item) not in read:
                self._read(item, follows_message=before is not None and before.type == "message")

    @property
    def tools(self) -> list[Tool]:
        return self._history.tools

    @property
    def left_out(self) -> set[str]:
        return self._hosted | self._history.left_out

    def _declare(self, tools: Iterable[ResponsesTool]) -> Iterator[ResponsesTool]:
        for tool in tools:
            if tool.type == "namespace":
                inner = (each.model_copy(update={"namespace": tool.name}) for each in tool.tools)
                yield from self._declare(inner)
            elif tool.is_hosted:
                self._hosted.add(f"tools.type={tool.type}")
            else:
                self.declared[tool.model_name] = tool
                yield tool

    def _read(self, item: Item, *, follows_message: bool) -> None:
        history, add = self._history, self.messages.append
        match item.type:
            case "message" if item.role is None:
                raise RequestError("an input message needs a role")
            case "message" if item.role == "assistant" and follows_message:
                self.messages += history.messages("assistant", item.content)
            case "message" if item.role == "assistant":
                self._extend_turn(*history.messages("assistant", item.content))
            case "message":
                role: Literal["user", "system"] = "user" if item.role == "user" else "system"
                self.messages += history.messages(role, item.content)
            case "reasoning":
                shown, hidden = history.text(item.content, "assistant"), item.encrypted_content
                if hidden and decrypted(hidden) is None:
                    history.left_out.add("input.encrypted_content")
                reasoning = shown or decrypted(hidden) or history.text(item.summary, "assistant")
                add(Message("assistant", reasoning=reasoning or None))
            case "function_call" if not item.name:
                raise RequestError("a function_call item needs a name")
            case "function_call":
                call = ToolCall(item.call_id, item.full_name, item.arguments)
                self._extend_turn(Message("assistant", calls=[call]))
            case "function_call_output":
                add(Message("tool", history.text(item.output, "tool"), answers=item.call_id))
            case "tool_search_output" if item.call_id:
                found = self._definitions(item) or "No tool was found."
                add(Message("tool", found, answers=item.call_id))
            case "tool_search_output" | "additional_tools":
                if definitions := self._definitions(item):
                    add(Message("system", definitions))
            case _:
                history.left_out.add(f"input.type={item.type}")

    def _definitions(self, item: Item) -> str:
        return "\n".join(self._history.define(tool.tool()) for tool in self._declare(item.tools))

    def _extend_turn(self, more: Message) -> None:
        """One assistant turn arrives as several items: reasoning first, then text and calls."""
        continues = self.messages and self.messages[-1].role == "assistant"
        turn = self.messages.pop() if continues else Message("assistant")
        content, calls = turn.content + more.content, [*turn.calls, *more.calls]
        self.messages.append(Message("assistant", content, turn.reasoning or more.reasoning, calls))


def _precedes_the_turns(item: Item) -> bool:
    return item.type == "additional_tools" or item.role in ("system", "developer")
