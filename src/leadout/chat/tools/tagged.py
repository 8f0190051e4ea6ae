"""Reading the formats that write each argument between tags, with nothing escaped.

In the strict reading a value ends only at its closing tag, and only if the next key or the end of
the arguments follows. Any other tag in a value is text, unless that reading fails and a closing
tag that the model left out there explains it.
"""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from leadout.chat.parts import Part
from leadout.chat.scanner import Reading, Scanner, Sink, T, discard
from leadout.chat.tools.arguments import CallArguments
from leadout.chat.tools.base import Emit
from leadout.chat.tools.schema import Parameters
from leadout.chat.tools.values import json_type

CALL, CALL_END = "<tool_call>", "</tool_call>"
# Stands for the tags that a model left out by ending its turn.
_TURN_END = "end of turn"
_OUTSIDE_STRINGS = re.compile(r'[^"\\<]*')
_INSIDE_A_STRING = re.compile(r'[^"\\\n]*')


class Key(NamedTuple):
    name: str
    # Whether the tags up to its value were all there.
    is_sound: bool = True


@dataclass(frozen=True, kw_only=True)
class Markup:
    key: str
    value_end: str
    # The tag that follows the last value.
    last: str
    # The tags at which a value may end, with any white space that belongs to them.
    stops: Sequence[str]
    # Reads from after `key` to the value; `None` if there is no value.
    read_key: Callable[[Scanner], Reading[Key | None]]
    # Reads from after `key` to the value, and gives up at the first flaw.
    read_sound_key: Callable[[Scanner], Reading[str | None]]
    # Whether what follows a closing tag, which has been read, looks like the end of the call.
    ends_call: Callable[[Scanner, str, Container[str]], Reading[bool]]
    # The template's own spellings of JSON's constants.
    constants: Mapping[str, str] = field(default_factory=dict)


class _Outlook(NamedTuple):
    """The strict reading of the rest of a call."""

    # The last place at which each key is given.
    places: Mapping[str, int]
    is_whole: bool


class TaggedCall:
    def __init__(
        self,
        scanner: Scanner,
        markup: Markup,
        name: str,
        tools: Mapping[str, Parameters],
        emit: Emit,
    ) -> None:
        self._scanner = scanner
        self._markup = markup
        self._tools = tools
        self._parameters = tools.get(name) or Parameters({})
        emit(Part("call", name))
        self._arguments = CallArguments(self._parameters, markup.constants, emit)

    def read(self, tag: str | None) -> Reading[str | None]:
        """Read on from the tag after the name. Returns the last tag; `None` if the call is cut."""
        tag = yield from self._read_members(
            tag, lambda key: self._arguments.read(key.name, partial(self._read_value, key))
        )
        self._arguments.end(whole=tag is not None)
        return tag

    def _read_members(
        self, tag: str | None, read_value: Callable[[Key], Reading[str | None]]
    ) -> Reading[str | None]:
        markup = self._markup
        while tag == markup.key:
            if (key := (yield from markup.read_key(self._scanner))) is None:
                tag = yield from self._scanner.accept(markup.key, markup.last)
            else:
                is_declared = key.name in self._parameters.keys
                tag = yield from read_value(
                    key if is_declared else key._replace(name=key.name.strip())
                )
        return tag

    def _read_value(self, key: Key, sink: Sink, *, repairs: bool = True) -> Reading[str | None]:
        """Returns the tag that follows the value, or `None` if the value was cut short."""
        scanner, types = self._scanner, self._parameters.types(key.name)
        if types & {"array", "object"}:
            # JSON has quotes of its own, and a tag between them is text.
            text = yield from scanner.ahead(_read_json(scanner))
            if json_type(text) in types - {"string"}:
                sink(scanner.take(len(text.rstrip())))
        is_flawed = not key.is_sound or "string" not in types
        repair = partial(self._repair, is_flawed=is_flawed) if repairs else None
        return (yield from self._read_text(sink, repair))

    def _read_text(
        self, sink: Sink, repair: Callable[[str], Reading[str | None]] | None = None
    ) -> Reading[str | None]:
        scanner, markup = self._scanner, self._markup
        while stop := (yield from scanner.until(markup.stops, sink, due=True)):
            if stop.lstrip() != markup.key:
                closing = scanner.take(len(stop)) + (yield from scanner.space())
                if stop.lstrip() == markup.value_end and (
                    following := (yield from scanner.expect(markup.key, markup.last))
                ):
                    return following
                if scanner.exhausted:
                    return None if scanner.cut_short else _TURN_END
                scanner.put_back(closing)
            if repair and (following := (yield from repair(stop))):
                return following
            sink(scanner.take(len(stop)))
        return None

    def _repair(self, stop: str, *, is_flawed: bool) -> Reading[str | None]:
        """End the value at `stop` if a tag must be missing there, and return what follows.

        `is_flawed` says that the value cannot be sound if it goes on.
        """
        scanner = self._scanner
        if stop.lstrip() == self._markup.key:
            if (yield from self._begins_argument(stop, is_flawed)):
                return (yield from scanner.expect(self._markup.key))
        elif (yield from self._ends_call(stop, is_flawed)):
            scanner.take(len(stop))
            yield from scanner.expect(CALL_END)
            return CALL_END
        return None

    def _begins_argument(self, stop: str, is_flawed: bool) -> Reading[bool]:
        scanner, parameters = self._scanner, self._parameters
        key = yield from self._peek_after(stop, self._markup.read_sound_key(scanner))
        if key is None or key not in parameters.keys or self._arguments.has(key):
            return False
        outlook = yield from scanner.survey(self._read_outlook())
        if outlook.places.get(key, 0) > scanner.place:
            return False
        is_required = all(key in shape.required for shape in parameters.shapes)
        return is_flawed or (is_required if outlook.is_whole else not scanner.cut_short)

    def _ends_call(self, stop: str, is_flawed: bool) -> Reading[bool]:
        scanner = self._scanner
        ends_call = self._markup.ends_call(scanner, stop.lstrip(), self._tools)
        if not (yield from self._peek_after(stop, ends_call)):
            return False
        if is_flawed:
            return True
        outlook = yield from scanner.survey(self._read_outlook())
        # The strict reading takes the next call's keys for this one's.
        given = filter(self._arguments.has, self._parameters.keys)
        if any(outlook.places.get(key, 0) > scanner.place for key in given):
            return True
        return not outlook.is_whole and not scanner.cut_short

    def _peek_after(self, stop: str, reading: Reading[T]) -> Reading[T]:
        def after() -> Reading[T]:
            self._scanner.take(len(stop))
            return (yield from reading)

        return self._scanner.ahead(after())

    def _read_outlook(self) -> Reading[_Outlook]:
        places: dict[str, int] = {}

        def note(key: Key) -> Reading[str | None]:
            places[key.name] = self._scanner.place
            return self._read_value(key, discard, repairs=False)

        tag = yield from self._read_members((yield from self._read_text(discard)), note)
        return _Outlook(places, tag == self._markup.last)


def _read_json(scanner: Scanner) -> Reading[str]:
    """The text up to the first tag that is outside JSON's strings."""
    pieces = [(yield from scanner.span(_OUTSIDE_STRINGS))]
    is_inside = False
    while mark := (yield from scanner.accept('"', *(["\\"] if is_inside else []))):
        if mark == "\\":
            mark += (yield from scanner.accept('"', "\\")) or ""
        is_inside ^= mark == '"'
        text = yield from scanner.span(_INSIDE_A_STRING if is_inside else _OUTSIDE_STRINGS)
        pieces += [mark, text]
    return "".join(pieces)
