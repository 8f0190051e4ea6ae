"""Refusing a grammar or a schema that nests so deeply that compiling it would end the process.

llguidance follows each reference by recursion, and a few thousand levels overflow its stack.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate
from typing import Any, TypeVar
from urllib.parse import unquote

from leadout.errors import RequestError

Node = TypeVar("Node", bound=Hashable)

MAX_DEPTH = 1500

# Comments, strings and regular expressions. One that is not closed ends with its line.
_QUOTED = re.compile(r'(?:#|//).*|"(?:\\.|[^"\\\n])*"?|/(?:\\.|[^/\\\n])*/?')
_DEFINITION = re.compile(r"^[ \t]*+[?!]?([\w-]++)[^:\n]*:", re.MULTILINE)
_NAME = re.compile(r"[\w-]+")
_BRACKETS = {"(": 1, "[": 1, ")": -1, "]": -1}


def check_lark_depth(lark: str) -> None:
    """A rule is one level, and each bracket around a part of it is another."""
    _, *pieces = _DEFINITION.split(_QUOTED.sub("", lark))
    levels, uses = Counter[str](), defaultdict[str, set[str]](set)
    for name, body in zip(pieces[::2], pieces[1::2], strict=True):
        levels[name] += max(accumulate(filter(None, map(_BRACKETS.get, body)), initial=1))
        uses[name].update(_NAME.findall(body))
    _check(levels, uses, "the grammar's rules")


def check_schema_depth(schema: object) -> None:
    """Each JSON object is a level. A reference that is no plain pointer may lead anywhere."""
    objects: list[dict[str, Any]] = []
    uses: dict[int, list[int]] = {}
    pending = [schema]
    while pending:
        node = pending.pop()
        members = (
            node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        )
        pending += (inner := [each for each in members if isinstance(each, dict | list)])
        uses[id(node)] = list(map(id, inner))
        if isinstance(node, dict):
            objects.append(node)
    has_own_bases = any(isinstance(each.get("$id"), str) for each in objects[1:])
    for each in objects:
        if isinstance(reference := each.get("$ref"), str):
            uses[id(each)].append(id(schema if has_own_bases else _target(schema, reference)))
    _check(Counter(map(id, objects)), uses, "the schema's references")


def _target(schema: object, reference: str) -> object:
    base, *keys = unquote(reference).split("/")
    node: Any = schema
    with suppress(LookupError, TypeError, ValueError):
        for key in keys:
            key = key.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
        return node if base == "#" else schema
    return schema


def _check(levels: Counter[Node], uses: Mapping[Node, Collection[Node]], subject: str) -> None:
    order, depths = TopologicalSorter(uses), dict[Node, int]()
    with suppress(CycleError):
        order.prepare()
    while ready := order.get_ready():
        for node in ready:
            below = map(depths.__getitem__, uses.get(node, ()))
            depths[node] = levels[node] + max(below, default=0)
        order.done(*ready)
    # One path may pass through everything that leads to a recursion.
    recursive = sum(levels[node] for node in levels.keys() - depths.keys())
    if (depth := recursive + max(depths.values(), default=0)) > MAX_DEPTH:
        raise RequestError(
            f"{subject} may nest {depth:,} deep, and at most {MAX_DEPTH:,} levels can be enforced"
        )
