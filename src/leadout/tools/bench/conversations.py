"""Recorded conversations: OpenAI's `messages` and `tools`, or the rows of MLPerf's JSON Lines."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from leadout.errors import LeadoutError
from leadout.tools.bench.reading import reading
from leadout.tools.bench.results import problem
from leadout.tools.bench.text import printable

_NOT_SPACE = re.compile(r"\S")


def _text(content: object) -> object:
    if not isinstance(content, list):
        return "" if content is None else content
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only text can be replayed")
    return "\n".join(map(str, texts))


def _as_json(arguments: object) -> object:
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


Text = Annotated[str, BeforeValidator(_text)]


class Function(BaseModel):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_json)]


class Call(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: Function


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    reasoning_content: str | None = Field(
        default=None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None


class Conversation(BaseModel):
    name: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    @cached_property
    def digest(self) -> str:
        """The same for one conversation in either form of file."""
        content = [[message.model_dump() for message in self.messages], self.tools or None]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def replies(self) -> list[int]:
        """The places of the messages that a server was asked for."""
        roles = [message.role for message in self.messages]
        return [at for at in range(1, len(roles)) if roles[at] == "assistant" != roles[at - 1]]


class _ToolResult(BaseModel):
    tool_call_id: str
    content: Text


class _Row(Message):
    conversation_id: str | int
    turn: int
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_results: list[_ToolResult] | None = None

    def messages(self) -> list[Message]:
        if self.tool_results:
            return [Message(role="tool", **result.model_dump()) for result in self.tool_results]
        return [Message.model_validate(self.model_dump())]


def read_all(paths: Sequence[Path]) -> list[Conversation]:
    found: dict[str, Conversation] = {}
    for path in paths:
        with reading(path) as data:
            conversations = _parse(data.decode(json.detect_encoding(data)), path.stem)
        for conversation in conversations:
            if (first := found.setdefault(conversation.digest, conversation)) is not conversation:
                raise LeadoutError(
                    printable(
                        f"{conversation.name} in {path} repeats {first.name}, so it would be "
                        "served from the cache; give each conversation once"
                    )
                )
    return list(found.values())


def _parse(text: str, stem: str) -> list[Conversation]:
    conversations, rows = list[Conversation](), dict[str, list[_Row]]()
    for line, record in _records(text):
        try:
            if isinstance(record, dict) and "messages" in record:
                name = f"{stem}, {len(conversations) + 1}" if conversations else stem
                conversations.append(Conversation.model_validate(record | {"name": name}))
            elif isinstance(record, dict) and "conversation_id" in record:
                row = _Row.model_validate(record)
                rows.setdefault(str(row.conversation_id), []).append(row)
            else:
                raise ValueError(
                    f"line {line}: expected an object with `messages`, or MLPerf's row with "
                    "`conversation_id`"
                )
        except ValidationError as error:
            raise ValueError(f"line {line}: {problem(error)}") from None
    conversations += [_of_rows(name, own) for name, own in rows.items()]
    if not conversations:
        raise ValueError("it holds no conversation")
    for conversation in conversations:
        if not conversation.replies:
            raise ValueError(f"{conversation.name} has no assistant's reply to replay")
    return conversations


def _records(text: str) -> Iterator[tuple[int, object]]:
    """Each JSON value, or each item of one that is a list, with the line where the value begins."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        value, end = decoder.raw_decode(text, found.start())
        yield from ((line, item) for item in (value if isinstance(value, list) else [value]))


def _of_rows(name: str, rows: list[_Row]) -> Conversation:
    rows.sort(key=lambda row: row.turn)
    for expected, row in enumerate(rows, 1):
        if row.turn != expected:
            raise ValueError(f"{name} has turn {row.turn} where turn {expected} should be")
    system = [Message(role="system", content=row.system) for row in rows if row.system]
    return Conversation(
        name=name,
        messages=system[:1] + [message for row in rows for message in row.messages()],
        tools=next((row.tools for row in rows if row.tools), None),
    )
