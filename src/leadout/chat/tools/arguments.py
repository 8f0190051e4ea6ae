"""Turning a call's untyped values into a JSON object, as they are read."""

import json
from collections.abc import Callable, Mapping

from leadout.chat.parts import Part
from leadout.chat.scanner import Reading, Sink, discard
from leadout.chat.tools.base import Emit
from leadout.chat.tools.schema import STRING, Parameters
from leadout.chat.tools.values import fitting_shapes, json_type, typed_json

# Passes a value to a sink. Returns the tag that follows it, or `None` if the value was cut short.
ReadValue = Callable[[Sink], Reading[str | None]]


class CallArguments:
    """`constants` maps the format's own spellings of JSON's constants to JSON's."""

    def __init__(self, parameters: Parameters, constants: Mapping[str, str], emit: Emit) -> None:
        self._parameters = parameters
        self._constants = constants
        self._emit = emit
        self._texts: dict[str, str] = {}
        # A value whose type depends on the other arguments waits for them, and they keep its order.
        self._held: list[str] = []
        self._separator = ""
        self._write("{")

    def has(self, key: str) -> bool:
        """Counting the one that is being read."""
        return key in self._texts

    def read(self, key: str, read_value: ReadValue) -> Reading[str | None]:
        if self.has(key):  # the first value may have been sent, so it is the one that stands
            return (yield from read_value(discard))
        self._texts[key] = ""
        pieces: list[str] = []
        types = self._parameters.types(key)
        flows = types == STRING and not self._held

        def add(text: str) -> None:
            pieces.append(text)
            if flows:
                self._write(json.dumps(text, ensure_ascii=False)[1:-1])

        if flows:
            self._write_member(key, '"')
        if not (tag := (yield from read_value(add))):
            return None
        text = "".join(pieces)
        if (constant := self._constants.get(text)) and json_type(constant) in types:
            text = constant
        self._texts[key] = text
        if flows:
            self._write('"')
        elif self._held or self._is_in_doubt(key):
            self._held.append(key)
        else:
            self._write_member(key, typed_json(text, types))
        return tag

    def end(self, *, whole: bool) -> None:
        shapes = fitting_shapes(self._parameters, self._texts) if self._held else ()
        for key in self._held:
            types = self._parameters.types(key, shapes)
            self._write_member(key, typed_json(self._texts[key], types))
        if whole:
            self._write("}")
            self._emit(Part("call_end"))

    def _is_in_doubt(self, key: str) -> bool:
        shapes = (shape for shape in self._parameters.shapes if shape.member(key))
        each = {self._parameters.types(key, [shape]) for shape in shapes}
        return len(each) > 1 and len({typed_json(self._texts[key], types) for types in each}) > 1

    def _write_member(self, key: str, value: str) -> None:
        self._write(f"{self._separator}{json.dumps(key, ensure_ascii=False)}: {value}")
        self._separator = ", "

    def _write(self, text: str) -> None:
        self._emit(Part("arguments", text))
