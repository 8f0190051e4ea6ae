"""Reading the content parts of a history, in the spellings of all three APIs.

A client replays its history for ever, so a part is never refused. It is rendered if it can be, and
otherwise left out and named.
"""

import base64
import json
import mimetypes
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator

from leadout.chat.conversation import Message, Role, Tool, ToolCall, decode_arguments
from leadout.errors import RequestError
from leadout.server.limits import MAX_TOOLS
from leadout.server.protocols.base import LABELS, unread
from leadout.server.protocols.options import Items

ContentPart = Mapping[str, Any]

_MEDIA = ("image", "audio", "video", "file", "document", "screenshot")
_TEXT_SUBTYPES = ("json", "xml", "yaml", "javascript")
_TEXT_TYPES = ("text", "input_text", "output_text")


def _as_parts(content: object) -> list[dict[str, Any]]:
    return [
        part if isinstance(part, dict) else {"type": "text", "text": _as_text(part)}
        for part in (content if isinstance(content, list) else [content])
        if part is not None
    ]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_arguments(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        return decode_arguments(value)
    return value if isinstance(value, dict) else {"arguments": value}


Content = Annotated[Items[dict[str, Any]], BeforeValidator(_as_parts)]
Arguments = Annotated[dict[str, Any], BeforeValidator(_as_arguments)]


class History:
    """Reads one request's messages, in order."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        # Those of the request, and then those that its messages define.
        self.tools = list(tools)
        self.left_out: set[str] = set()
        self._places = {tool.name: place for place, tool in enumerate(self.tools)}
        self._shown: set[str] = set()

    def messages(self, role: Role, parts: Sequence[ContentPart]) -> list[Message]:
        """One turn. The tool results in a user's turn become messages before it."""
        if role == "assistant":
            return [self._reply(parts)]
        results = [self._result(part) for part in parts if part.get("type") == "tool_result"]
        others = [part for part in parts if part.get("type") != "tool_result"]
        texts = self._texts(others, role)
        text = "\n".join(texts)
        # An empty system message means "no system prompt", which one that was left out does not.
        is_left_out = not texts and any(part.get("type") not in _TEXT_TYPES for part in others)
        if (results and not text) or (role == "system" and is_left_out):
            return results
        return [*results, Message(role, text)]

    def text(self, parts: Sequence[ContentPart], role: Role) -> str:
        """Templates take nothing but one string."""
        # The assistant's parts are pieces of one generated text, which the prefix cache holds.
        return ("" if role == "assistant" else "\n").join(self._texts(parts, role))

    def define(self, tool: Tool) -> str:
        """Let the model call a tool that a message brings, and give the text that shows it."""
        place = self._places.setdefault(tool.name, len(self.tools))
        if place >= MAX_TOOLS:
            raise RequestError(f"the request and its messages hold more than {MAX_TOOLS} tools")
        if place == len(self.tools) or self.tools[place].deferred:
            self.tools[place : place + 1] = [replace(tool, deferred=True)]
            self._shown.discard(tool.name)
        return self._refer_to(tool.name)

    def _refer_to(self, name: str) -> str:
        """A definition is shown once, or short references could make a prompt of any length."""
        if name not in self._places:
            return _withdrawn(name)
        tool = self.tools[self._places[name]]
        if not tool.deferred or name in self._shown:
            return f"The tool {name} can be called. It is defined above."
        self._shown.add(name)
        return f"The tool {name} can now be called:\n{_as_text(tool.for_template())}"

    def _reply(self, parts: Sequence[ContentPart]) -> Message:
        thoughts, calls, others = [], [], []
        for part in parts:
            match part:
                case {"type": "thinking", "thinking": thought} | {
                    "type": "thinking" | "reasoning",
                    "text": thought,
                }:
                    thoughts.append(self._nested(thought, "assistant"))
                    self._name_unread(part, "thinking" if "thinking" in part else "text")
                case {"type": "tool_use", "name": str(name)}:
                    arguments = _as_arguments(part.get("input") or {})
                    calls.append(ToolCall(str(part.get("id", "")), name, arguments))
                    self._name_unread(part, "name", "input")
                case _:
                    others.append(part)
        text = self.text(others, "assistant")
        return Message("assistant", text, reasoning="".join(thoughts) or None, calls=calls)

    def _result(self, part: ContentPart) -> Message:
        text = "Error: " * bool(part.get("is_error")) + self._nested(part.get("content"), "tool")
        self._name_unread(part, "is_error", "content", "tool_use_id")
        return Message("tool", text, answers=str(part.get("tool_use_id", "")))

    def _nested(self, content: object, role: Role) -> str:
        return self.text(_as_parts(content), role)

    def _texts(self, parts: Sequence[ContentPart], role: Role) -> list[str]:
        return [text for part in parts if (text := self._text(part, role)) is not None]

    def _text(self, part: ContentPart, role: Role) -> str | None:
        text: str | None = None
        read: Sequence[str] = ()
        match part:
            case {"text": str(text)}:
                read = ["text"]
            case {"refusal": str(text)}:
                read = ["refusal"]
            case {"type": kind} if kind in _TEXT_TYPES and part.get("text") is None:
                self._name_unread(part, "content")
                return self._nested(part.get("content"), role) or None
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"name": str(name)},
            }:
                text, read = self._refer_to(name), ["tool_name", "tool"]
            case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
                text, read = self._define_in_place(definition), ["tool"]
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                text, read = _withdrawn(name), ["tool"]
            case {"type": "search_result"}:
                body = self._nested(part.get("content"), role)
                text = _headed(body, part.get("title"), part.get("source"))
                read = ["content", "title", "source"]
            case {"type": "document", "source": dict(source)}:
                text = _headed(self._source(source, role), part.get("title"), part.get("context"))
                read = ["source", "title", "context"]
            case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file):
                text = _headed(_file_text(file), file.get("filename"))
                read = ["file", "file_data", "filename"]
            case _ if role == "tool" and "type" not in part:
                return _as_text(part)
        if text is None:
            return self._leave_out(str(part.get("type"))[:40], role)
        self._name_unread(part, *read)
        return text

    def _name_unread(self, part: ContentPart, *read: str) -> None:
        self.left_out.update(f"content.{name}" for name in unread(part, LABELS.union(read)))

    def _leave_out(self, kind: str, role: Role) -> str | None:
        """The model is told of what it was meant to look at, so that it does not make it up."""
        self.left_out.add(f"content.type={kind}")
        if role == "tool" or (role != "assistant" and any(word in kind for word in _MEDIA)):
            return f"[{kind} left out: this model reads only text]"
        return None

    def _source(self, source: Mapping[str, Any], role: Role) -> str | None:
        match source:
            case {"type": "text", "data": str(text)}:
                return text
            case {"type": "content", "content": content}:
                return self._nested(content, role)
            case {"type": "base64", "media_type": str(media_type), "data": str(data)}:
                return _decoded(media_type, data)
        return None

    def _define_in_place(self, definition: Mapping[str, Any]) -> str | None:
        match definition:
            case {"name": str(name), "input_schema": dict(schema)}:
                return self.define(Tool.of(name, definition.get("description"), schema))
        return None  # a tool that its vendor hosts


def _withdrawn(name: str) -> str:
    return f"The tool {name} is no longer available."


def _headed(body: str | None, *headings: object) -> str | None:
    if body is None:
        return None
    return "\n".join([*(each for each in headings if each and isinstance(each, str)), body])


def _file_text(file: Mapping[str, Any]) -> str | None:
    """`file_data` is a data URL, or bare base64 of the type that the file's name gives."""
    data = str(file.get("file_data") or "")
    if data.startswith("data:"):
        head, _, data = data.removeprefix("data:").partition(";base64,")
        return _decoded(head.partition(";")[0], data)
    return _decoded(mimetypes.guess_type(str(file.get("filename")))[0] or "", data)


def _decoded(media_type: str, data: str) -> str | None:
    is_text = media_type.startswith("text/") or (
        media_type.startswith("application/") and media_type.endswith(_TEXT_SUBTYPES)
    )
    try:
        return base64.b64decode(data).decode("utf-8-sig") if is_text and data else None
    except ValueError:
        return None
