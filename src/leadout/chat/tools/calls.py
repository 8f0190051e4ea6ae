"""What a client gets of the calls that a parser finds."""

import json
from collections.abc import Sequence

from leadout.chat.conversation import FREEFORM_KEY, Tool, decode_arguments
from leadout.chat.json_text import parse_json
from leadout.chat.parts import Part
from leadout.chat.tools.base import Emit


class Calls:
    """A call whose arguments are not a JSON object is left without its end, as if it were cut."""

    def __init__(self, tools: Sequence[Tool], emit: Emit, *, parallel: bool) -> None:
        self.begun = 0
        self._ended = 0
        self._emit = emit
        self._parallel = parallel
        self._freeform = {tool.name for tool in tools if tool.freeform}
        self._holds_arguments = False
        self._arguments: list[str] = []

    @property
    def all_whole(self) -> bool:
        """Of those that the client got, and there is at least one."""
        return self._ended == (self.begun if self._parallel else 1) > 0

    def add(self, part: Part) -> None:
        self.begun += part.kind == "call"
        if self.begun > 1 and not self._parallel:
            return
        if part.kind == "call":
            self._holds_arguments, self._arguments = part.text in self._freeform, []
            self._emit(part)
        elif part.kind == "arguments":
            self._arguments.append(part.text)
            if not self._holds_arguments:
                self._emit(part)
        elif _is_object(arguments := "".join(self._arguments)):
            if self._holds_arguments:
                self._emit(Part("arguments", _plain_text(arguments)))
            self._ended += 1
            self._emit(part)


def _is_object(text: str) -> bool:
    try:
        return isinstance(parse_json(text.encode()), dict)
    except ValueError:
        return False


def _plain_text(arguments: str) -> str:
    """A model that misnames the one argument still means it."""
    values = decode_arguments(arguments)
    value = values.get(FREEFORM_KEY, next(iter(values.values()), ""))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
