"""Messages and tools as programs and data sets write them: OpenAI's shapes, in plain values."""

from collections.abc import Mapping, Sequence
from typing import Any

from leadout.chat.conversation import Conversation, Message, Role, Tool, ToolCall, decode_arguments
from leadout.errors import RequestError

_ROLES: Mapping[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
}


def read_conversation(messages: object, tools: object = None) -> Conversation:
    definitions = (each.get("function", each) for each in _objects(tools or [], "tools"))
    return Conversation(
        messages=[_message(each) for each in _objects(messages, "messages")],
        tools=[Tool(each) for each in _objects(list(definitions), "tools")],
    )


def _message(record: Mapping[str, Any]) -> Message:
    """A template would skip a role that it does not know, and the message with it."""
    if (role := _ROLES.get(str(record.get("role")).strip().lower())) is None:
        raise RequestError('each message needs a "role": system, user, assistant or tool')
    calls = [_call(each) for each in _objects(record.get("tool_calls") or [], "tool_calls")]
    content = record.get("content")
    if isinstance(content, list | tuple):
        texts = [_text(part, "text") for part in _objects(content, "content")]
        # As in the HTTP API: the assistant's parts are pieces of one text.
        joint = "" if role == "assistant" else "\n"
        content = None if None in texts else joint.join(text or "" for text in texts)
    elif content is None and calls:
        content = ""
    if not isinstance(content, str):
        raise RequestError('each message needs a "content" of text')
    reasoning = _text(record, "reasoning") or _text(record, "reasoning_content") or None
    return Message(
        role, content, reasoning, calls, _text(record, "tool_call_id"), _text(record, "name")
    )


def _call(record: Mapping[str, Any]) -> ToolCall:
    function = record.get("function", record)
    if not isinstance(function, Mapping) or not (name := _text(function, "name")):
        raise RequestError('each tool call needs a function with a "name"')
    arguments = function.get("arguments") or {}
    arguments = decode_arguments(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise RequestError('a tool call\'s "arguments" must be an object, or its JSON text')
    return ToolCall(_text(record, "id") or "", name, arguments)


def _objects(value: object, name: str) -> Sequence[Mapping[str, Any]]:
    if not isinstance(value, list | tuple) or not all(isinstance(i, Mapping) for i in value):
        raise RequestError(f'"{name}" must be a list of objects')
    return value


def _text(record: Mapping[str, Any], key: str) -> str | None:
    if not isinstance(value := record.get(key), str | None):
        raise RequestError(f'"{key}" must be text')
    return value
