"""What every protocol is made of: a body that is validated once, and a writer for the reply."""

import json
import secrets
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from fastapi import Response
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import to_json

from leadout.chat.json_text import parse_json
from leadout.errors import RequestError
from leadout.server.failures import Failure
from leadout.server.requests import ChoiceStep, ParsedRequest, PreparedRequest, Usage
from leadout.server.store.shelf import Shelf

# Everything outside ASCII is escaped, because some clients also break lines at U+2028 and U+0085.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

# Fields that no protocol declares, with the values that describe what the server does anyway.
_AS_IT_IS = (
    ("store", False),
    ("background", False),
    ("truncation", "disabled"),
    ("format", {"type": "text"}),
)
# On an item of a list, these ask for nothing: they identify it, come back from our own replies,
# or mark a prefix, which is cached anyway.
LABELS = frozenset({"type", "id", "index", "status", "signature", "cache_control"})


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(body), status, headers, media_type="application/json")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def unread(members: Mapping[str, object], read: Container[str] = ()) -> Iterator[str]:
    """The names of the other members that ask for something."""
    for name, value in members.items():
        asks = value not in (None, "", [], {}, ()) and (name, value) not in _AS_IT_IS
        if asks and name not in read:
            yield name


class Fields(BaseModel):
    """A JSON object of a request. A null is the same as an absent field."""

    model_config = ConfigDict(extra="allow", defer_build=True)
    # Fields for which null does have a meaning of its own.
    nullable: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        return {
            key: value for key, value in data.items() if value is not None or key in cls.nullable
        }

    @property
    def is_hosted(self) -> bool:
        """Whether it is a tool that the vendor would run. That is left out and named as a whole."""
        return False

    def unknown(self) -> Iterator[str]:
        """The fields that ask for something and are not read, here and at any depth."""
        yield from unread(self.model_extra or {})
        yield from unread({name: getattr(self, name) for name in self.misplaced()})
        for name, value in vars(self).items():
            if isinstance(value, Fields):
                yield from (f"{name}.{inner}" for inner in value.unknown())
            elif isinstance(value, tuple) and value and isinstance(value[0], Fields):
                found = {inner for item in value if not item.is_hosted for inner in item.unknown()}
                yield from (f"{name}.{inner}" for inner in found - LABELS)

    def misplaced(self) -> Iterable[str]:
        """The declared fields that only objects of another role or type have a use for."""
        return ()


class Body(Fields):
    model: str | None = None

    @classmethod
    def read(cls, text: bytes) -> Self:
        try:
            data = parse_json(text)
        except ValueError as error:
            reason = str(error).replace(
                "recursion limit exceeded", "more than 200 levels of nesting"
            )
            raise RequestError(f"the body is not valid JSON: {reason}") from None
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _failure(error) from None


class Writer(ABC):
    """Writes one reply: either `whole`, or `start`, each `step`, and then `end` or `fail`."""

    headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, prepared: PreparedRequest, usage: Usage) -> None:
        self.prepared = prepared
        # Kept up to date by the generation.
        self.usage = usage
        # Those that each choice's calls have been given.
        self.call_ids: dict[int, list[str]] = defaultdict(list)

    def new_call_id(self, prefix: str, choice: int = 0) -> str:
        self.call_ids[choice].append(call_id := new_id(prefix))
        return call_id

    def save(self, replies: list[str]) -> dict[str, Any]:
        """Store what clients may fetch, off the event loop. Returns the members that this changes.

        `replies` name what the store already holds of this reply.
        """
        return {}

    @abstractmethod
    def whole(self, choices: Sequence[ChoiceStep]) -> dict[str, Any]: ...

    def sent(self, whole: dict[str, Any]) -> object:
        """The JSON that a whole reply goes out as, for a protocol that has no object around it."""
        return whole

    @abstractmethod
    def start(self) -> str: ...

    @abstractmethod
    def step(self, step: ChoiceStep) -> str:
        """Runs for every round of every stream, so it must stay cheap."""

    @abstractmethod
    def keep_alive(self) -> str: ...

    @abstractmethod
    def end(self) -> str: ...

    @abstractmethod
    def fail(self, failure: Failure) -> str: ...


class PromptBody(Body):
    cache_salt: str = ""
    restore_reasoning: bool | None = None

    def fetch(self, shelf: Shelf) -> None:
        """Look up what the body refers to, before it is parsed."""

    @abstractmethod
    def parse(self) -> ParsedRequest: ...


class GenerationBody(PromptBody):
    stream: bool = False
    priority: int = 0

    @abstractmethod
    def writer(self, prepared: PreparedRequest, usage: Usage) -> Writer: ...


def _failure(error: ValidationError) -> Failure:
    first = error.errors(include_url=False)[0]
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])
    path = path.removeprefix(".")[:200]
    problem = first["msg"].removeprefix("Value error, ")
    problem = problem.replace("tuple", "list").replace("Tuple", "List")
    if not isinstance(first["input"], dict | list | tuple):
        problem += f"; got {to_json(first['input']).decode():.80}"
    return Failure(400, f"{path or 'the body'}: {problem}", param=path or None)
