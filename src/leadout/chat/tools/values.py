"""Values that are written without quotes: strings raw, and all others as JSON.

Only the schema can tell them apart.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence

from pydantic_core import from_json

from leadout.chat.tools.schema import TYPE_NAMES, Branch, Parameters, Types

# Python's parser warns of unknown escapes on standard error, so text with one is not given to it.
_KNOWN_ESCAPES = re.compile(r"""(?:[^\\]|\\[\\'"nrtux])*+""")


def written(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def typed_json(text: str, types: Types) -> str:
    """The JSON for a value, given the types that it may have.

    Where it may be a string, it is one unless a template would write another value just so.
    """
    if "string" not in types:
        text = text.strip()
        return text if json_type(text) else _python_literal(text) or _quoted(text)
    if (name := json_type(text)) == "string" or name not in types or text != text.strip():
        return _quoted(text)
    return (
        text if name in ("array", "object") or written(from_json(text)) == text else _quoted(text)
    )


def json_type(text: str) -> str | None:
    try:
        return TYPE_NAMES[type(from_json(text, allow_inf_nan=False))]
    except ValueError:
        return None


def fitting_shapes(parameters: Parameters, texts: Mapping[str, str]) -> Sequence[Branch]:
    """The shapes that a call's arguments contradict least, and then that declare most of them."""

    def admits(shape: Branch, key: str) -> bool:
        member = shape.member(key)
        value = from_json(typed_json(texts[key], parameters.types(key, [shape])))
        return any(
            TYPE_NAMES[type(value)] in branch.types and value in (branch.listed() or [value])
            for branch in parameters.branches(member)
        )

    def faults(shape: Branch) -> tuple[int, int]:
        wrong = sum(not admits(shape, key) for key in parameters.keys & texts.keys())
        return wrong + len(shape.required.keys() - texts), len(texts.keys() - shape.keys)

    counts = list(map(faults, parameters.shapes))
    fewest = min(counts)
    return [
        shape for shape, count in zip(parameters.shapes, counts, strict=True) if count == fewest
    ]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _python_literal(text: str) -> str | None:
    if not _KNOWN_ESCAPES.fullmatch(text):
        return None
    try:
        encoded = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        return None
    return encoded if json_type(encoded) else None
