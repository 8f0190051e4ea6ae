"""What a tool's JSON schema says of its arguments, and typing untyped text by it."""

import ast
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

Types = frozenset[str]

_TYPE_NAMES: Mapping[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANY: Types = frozenset(_TYPE_NAMES.values())
STRING: Types = frozenset({"string"})

# References and combinators are followed this deep; what lies beyond admits anything.
_MAX_DEPTH = 48
# Quotes inside strings are escaped, so in JSON this text can only be the start of a reference.
_REFERENCE = '"$ref": "#'
_POINTER = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*+")')
# Python's parser warns of unknown escapes on standard error, so text with one is not given to it.
_KNOWN_ESCAPES = re.compile(r"""(?:[^\\]|\\[\\'"nrtux])*+""")


class Parameters:
    """A tool's parameter schema. It comes from a client, so any part of it may be malformed."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root = schema

    @functools.cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(key for key, _, _ in self.members())

    def types(self, key: str) -> Types:
        """The JSON types that the argument `key` may have."""

        def of_member(node: Mapping[str, Any]) -> Types:
            member = _mapping(node.get("properties")).get(key, node.get("additionalProperties"))
            return self.types_of(member)

        return self._admitted(self._root, of_member, {}, 0) or ANY

    def types_of(self, schema: object) -> Types:
        return self._admitted(schema, _own_types, {}, 0)

    def members(self) -> Iterator[tuple[str, Mapping[str, Any], bool]]:
        """Each declared argument: its key, its schema and whether it is required."""
        nodes = self.conjuncts(self._root)
        required = [key for node in nodes for key in _list(node.get("required"))]
        schemas = {k: v for node in nodes for k, v in _mapping(node.get("properties")).items()}
        for key in dict.fromkeys([*schemas, *(key for key in required if isinstance(key, str))]):
            if schemas.get(key) is not False:
                yield key, _mapping(schemas.get(key)), key in required

    def conjuncts(self, schema: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """`schema` and all that it includes through `$ref` and `allOf`."""
        found = [schema]
        seen = {id(schema)}
        for node in found:
            for part in self._included(node):
                if isinstance(part, Mapping) and id(part) not in seen:
                    seen.add(id(part))
                    found.append(part)
        return found

    def standalone(self, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        """An argument's schema, with the parts of the whole that its references point into."""
        if _REFERENCE not in json.dumps(schema):
            return schema
        root = {k: v for k, v in self._reached_from(schema).items() if k not in ("$id", "$schema")}
        text = json.dumps({**schema, "$defs": {"root": root}})
        return _mapping(json.loads(text.replace(_REFERENCE, _REFERENCE + "/$defs/root")))

    def _reached_from(self, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        """The root, without the definitions and arguments to which no reference leads."""
        reached: dict[str, dict[str, Any]] = {}
        pending = [schema]
        while pending:
            for pointer in _POINTER.findall(json.dumps(pending.pop())):
                steps = _steps(json.loads(pointer))
                if len(steps) < 2 or steps[1] not in _mapping(self._root.get(steps[0])):
                    return self._root
                group, name = steps[:2]
                if name not in reached.setdefault(group, {}):
                    reached[group][name] = self._root[group][name]
                    pending.append(reached[group][name])
        return reached

    def _admitted(
        self,
        node: object,
        own: Callable[[Mapping[str, Any]], Types],
        known: dict[int, Types],
        depth: int,
    ) -> Types:
        if not isinstance(node, Mapping) or depth > _MAX_DEPTH:
            return frozenset() if node is False else ANY
        if id(node) not in known:
            known[id(node)] = ANY  # what a cycle of references sees
            types = own(node)
            for part in self._included(node):
                types &= self._admitted(part, own, known, depth + 1)
            for keyword in ("anyOf", "oneOf"):
                if options := _list(node.get(keyword)):
                    each = [self._admitted(option, own, known, depth + 1) for option in options]
                    types &= frozenset[str]().union(*each)
            known[id(node)] = types
        return known[id(node)]

    def _included(self, node: Mapping[str, Any]) -> list[object]:
        target = [resolved(self._root, node["$ref"])] if "$ref" in node else []
        return [*target, *_list(node.get("allOf"))]


def resolved(root: Mapping[str, Any], reference: object) -> object:
    """What a `$ref` points to inside `root`, or `None`."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: object = root
    for step in _steps(reference):
        members = {str(i): v for i, v in enumerate(_list(target))} or _mapping(target)
        target = members.get(step)
    return target


def typed_json(text: str, types: Types) -> str:
    """The JSON for a value that was written without quotes, given the types that it may have."""
    if decoded := _decode(text.strip()):
        encoded, type_name = decoded
        if "string" not in types or (type_name != "string" and type_name in types):
            return encoded
    return json.dumps(text if "string" in types else text.strip(), ensure_ascii=False)


def _decode(text: str) -> tuple[str, str] | None:
    """Text that is JSON or a Python literal, as JSON and with the name of its type."""
    try:
        return text, _TYPE_NAMES[type(from_json(text, allow_inf_nan=False))]
    except ValueError:
        if not _KNOWN_ESCAPES.fullmatch(text):
            return None
    try:
        encoded = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
        return encoded, _TYPE_NAMES[type(from_json(encoded))]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        return None


def _own_types(node: Mapping[str, Any]) -> Types:
    types = ANY
    declared = node.get("type")
    names = {name for name in _list(declared) or [declared] if isinstance(name, str)} & ANY
    if names:
        types &= names | ({"integer"} if "number" in names else set())
    if node.get("nullable") is True:
        types |= {"null"}
    if values := listed_values(node):
        types &= {_TYPE_NAMES[type(value)] for value in values}
    return types


def listed_values(node: Mapping[str, Any]) -> list[Any]:
    """The only values that a schema admits, if it lists them."""
    return [node["const"]] if "const" in node else _list(node.get("enum"))


def _steps(reference: str) -> list[str]:
    return [
        step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")[1:]
    ]


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
