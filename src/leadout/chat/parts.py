"""The pieces that a reply is made of."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple

# A call is `call` with its whole name, then `arguments` that join into a JSON object, then
# `call_end`. A call that was cut short has no `call_end`, and its JSON is left open. The arguments
# of a freeform tool are its plain text.
Kind = Literal["reasoning", "content", "call", "arguments", "call_end"]


class Part(NamedTuple):
    kind: Kind
    text: str = ""


def joined(parts: Iterable[Part]) -> list[Part]:
    """The same reply, with neighbouring pieces of one text made into one."""
    result: list[Part] = []
    for kind, run in groupby(parts, lambda part: part.kind):
        if kind == "call":
            result += run
        else:
            result.append(Part(kind, "".join(part.text for part in run)))
    return result
