"""What a tool's JSON schema says of its arguments."""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

Types = frozenset[str]
Node = Mapping[str, Any]
# Schemas that all hold of one value. Any of them may be `False`, or malformed.
Schemas = Sequence[object]

TYPE_NAMES: Mapping[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANY: Types = frozenset(TYPE_NAMES.values())
STRING: Types = frozenset({"string"})

# References and combinators are followed this deep; what lies beyond admits anything.
_MAX_DEPTH = 48
# Quotes inside strings are escaped, so in JSON this text can only be the start of a reference.
_REFERENCE = '"$ref": "#'
_POINTER = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*+")')
# Choices inside choices multiply. A schema may fork this often, and once more for so many
# characters of its text.
_FREE_FORKS, _CHARACTERS_A_FORK = 256, 16
# Summed over the branches of one value, with one for each branch. All of them may come next.
MOST_KEYS = 1024
CHOICES = ("anyOf", "oneOf")
_FOLLOWED = frozenset({"$ref", "allOf", "$defs", "definitions", *CHOICES})


class Branch:
    """One way to satisfy a schema: the nodes that hold once each of its choices is made."""

    def __init__(self, nodes: Sequence[Node], unmade: Iterable[str] = ()) -> None:
        self.nodes = nodes
        # The keywords of choices that were too many to follow.
        self.unmade = frozenset(unmade)

    def own_keywords(self) -> list[Node]:
        """Its nodes, without the keywords that only lead to others of them."""
        return [{k: v for k, v in node.items() if k not in _FOLLOWED} for node in self.nodes]

    def values(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    @functools.cached_property
    def required(self) -> Mapping[str, None]:
        names = (key for keys in self.values("required") for key in _list(keys))
        return dict.fromkeys(key for key in names if isinstance(key, str))

    @functools.cached_property
    def keys(self) -> Mapping[str, None]:
        """Those that it declares or requires, in the schema's order."""
        declared = (key for members in self.values("properties") for key in _mapping(members))
        return dict.fromkeys([*declared, *self.required])

    def member(self, key: str | None) -> Schemas:
        """What holds of a key's value. `None` stands for any key that is not declared."""
        found = []
        for node in self.nodes:
            if key is not None and key in (members := _mapping(node.get("properties"))):
                found.append(members[key])
            elif "additionalProperties" in node and "patternProperties" not in node:
                found.append(node["additionalProperties"])
        return found

    def items(self) -> list[Schemas]:
        """What holds of each item of a tuple, and then of all later items."""
        layouts = [
            (node["items"], node.get("additionalItems", True))
            if isinstance(node.get("items"), list)
            else (_list(node.get("prefixItems")), node.get("items", True))
            for node in self.nodes
        ]
        length = max((len(prefix) for prefix, _ in layouts), default=0)
        return [
            [prefix[index] if index < len(prefix) else rest for prefix, rest in layouts]
            for index in range(length + 1)
        ]

    def forbids(self, key: str | None) -> bool:
        return any(schema is False for schema in self.member(key))

    @property
    def admits_objects(self) -> bool:
        return "object" in self.types and not any(map(self.forbids, self.required))

    def listed(self) -> list[Any] | None:
        """The only values that it admits, if it lists them."""
        if not (lists := [values for node in self.nodes if (values := _listed_values(node))]):
            return None
        others = [set(map(json.dumps, values)) for values in lists[1:]]
        typed = (value for value in lists[0] if TYPE_NAMES[type(value)] in self.types)
        return [value for value in typed if all(json.dumps(value) in each for each in others)]

    def bounds(self, low: str, high: str) -> tuple[int, int | None]:
        lows, highs = ([n for n in self.values(name) if type(n) is int] for name in (low, high))
        return max(lows, default=0), min(highs, default=None)

    @functools.cached_property
    def types(self) -> Types:
        return ANY.intersection(*map(_own_types, self.nodes))


class Parameters:
    """A tool's parameter schema. It comes from a client, so any part of it may be malformed."""

    def __init__(self, schema: Node) -> None:
        self._root = schema
        self._forks = 0
        self._branches: dict[tuple[int, ...], Sequence[Branch]] = {}

    @functools.cached_property
    def shapes(self) -> Sequence[Branch]:
        """The branches of the root that arguments can take. There is at least one."""
        found = [branch for branch in self.branches([self._root]) if branch.admits_objects]
        return found or [Branch([self._root])]

    @functools.cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(key for shape in self.shapes for key in shape.keys)

    def types(self, key: str, shapes: Sequence[Branch] = ()) -> Types:
        """The JSON types that the argument `key` may have, in any of `shapes` or of all.

        A shape that is silent on a key admits anything for it, which tells nothing of its type.
        """
        each = {self.types_of(shape.member(key)) for shape in shapes or self.shapes} - {ANY}
        return frozenset[str]().union(*each) or ANY

    def types_of(self, schemas: Schemas) -> Types:
        return ANY.intersection(*(self._admitted(schema, {}, 0) for schema in schemas))

    def branches(self, schemas: Schemas) -> Sequence[Branch]:
        """Every way through the references, `allOf`, `anyOf` and `oneOf` of parts of the root."""
        if (identity := tuple(map(id, schemas))) not in self._branches:
            if (found := self._forked(schemas)) is None:
                common = list((self._conjuncts(schemas, {}) or {}).values())
                found = [Branch(common, (k for node in common for k in CHOICES if k in node))]
            self._branches[identity] = found
        return self._branches[identity]

    def _forked(self, schemas: Schemas) -> list[Branch] | None:
        """`None` if there are too many."""
        found: list[Branch] = []
        keys = 0
        # The nodes so far, the schemas to add to them, and the choices that are still to make.
        pending: list[tuple[dict[int, Node], Schemas, list[list[Any]]]] = [({}, schemas, [])]
        while pending:
            nodes, added, choices = pending.pop()
            if (new := self._conjuncts(added, nodes)) is None:
                continue
            nodes = nodes | new
            choices = choices + [
                options for node in new.values() for k in CHOICES if (options := _list(node.get(k)))
            ]
            if choices:
                self._forks += len(choices[0])
                if self._forks > self._most_forks:
                    return None
                pending += [(nodes, [option], choices[1:]) for option in reversed(choices[0])]
            else:
                found.append(Branch(list(nodes.values())))
                if (keys := keys + 1 + len(found[-1].keys)) > MOST_KEYS:
                    return None
        return found

    @functools.cached_property
    def _most_forks(self) -> int:
        return _FREE_FORKS + len(json.dumps(self._root)) // _CHARACTERS_A_FORK

    def _conjuncts(self, schemas: Schemas, known: Mapping[int, Node]) -> dict[int, Node] | None:
        """`schemas` and all that they include, by identity; `None` if that admits nothing."""
        found: dict[int, Node] = {}
        pending = list(schemas)
        for node in pending:
            if node is False:
                return None
            if isinstance(node, Mapping) and id(node) not in found and id(node) not in known:
                found[id(node)] = node
                pending += self._included(node)
        return found

    def standalone(self, schema: Node) -> Node:
        """An argument's schema, with the parts of the whole that its references point into."""
        if _REFERENCE not in json.dumps(schema):
            return schema
        root = {k: v for k, v in self._reached_from(schema).items() if k not in ("$id", "$schema")}
        text = json.dumps({**schema, "$defs": {"root": root}})
        return _mapping(json.loads(text.replace(_REFERENCE, _REFERENCE + "/$defs/root")))

    def _reached_from(self, schema: Node) -> Node:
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

    def _admitted(self, node: object, known: dict[int, Types], depth: int) -> Types:
        if not isinstance(node, Mapping) or depth > _MAX_DEPTH:
            return frozenset() if node is False else ANY
        if id(node) not in known:
            known[id(node)] = ANY  # what a cycle of references sees
            types = _own_types(node)
            for part in self._included(node):
                types &= self._admitted(part, known, depth + 1)
            for keyword in CHOICES:
                if options := _list(node.get(keyword)):
                    each = [self._admitted(option, known, depth + 1) for option in options]
                    types &= frozenset[str]().union(*each)
            known[id(node)] = types
        return known[id(node)]

    def _included(self, node: Node) -> list[object]:
        target = [resolved(self._root, node["$ref"])] if "$ref" in node else []
        return [*target, *_list(node.get("allOf"))]


def resolved(root: Node, reference: object) -> object:
    """What a `$ref` points to inside `root`, or `None`."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: object = root
    for step in _steps(reference):
        members = {str(i): v for i, v in enumerate(_list(target))} or _mapping(target)
        target = members.get(step)
    return target


def _own_types(node: Node) -> Types:
    types = ANY
    declared = node.get("type")
    names = {name for name in _list(declared) or [declared] if isinstance(name, str)} & ANY
    if names:
        types &= names | ({"integer"} if "number" in names else set())
    if node.get("nullable") is True:
        types |= {"null"}
    if values := _listed_values(node):
        types &= {TYPE_NAMES[type(value)] for value in values}
    return types


def _listed_values(node: Node) -> list[Any]:
    return [node["const"]] if "const" in node else _list(node.get("enum"))


def _steps(reference: str) -> list[str]:
    return [
        step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")[1:]
    ]


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: object) -> Node:
    return value if isinstance(value, Mapping) else {}
