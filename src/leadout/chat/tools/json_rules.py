"""The grammar of a tool's JSON values.

llguidance fixes the order of an object's keys, so objects and the arrays around them are spelt out
here, and it is given all the rest.
"""

import json

from leadout.chat.tools.base import JSON_COLON, JSON_COMMA, JSON_SPACE, Rules
from leadout.chat.tools.members import UNENFORCED, Members, argument_sets
from leadout.chat.tools.schema import Branch, Node, Parameters, Schemas

_SPACE = f"({JSON_SPACE})?"
_COMMA, _COLON = f"/{JSON_COMMA}/", f"/{JSON_COLON}/"
_ANY_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'


class JsonRules:
    """For one tool. Each method returns an expression."""

    def __init__(self, rules: Rules, parameters: Parameters) -> None:
        self._rules = rules
        self._parameters = parameters
        # By the identities of their schemas, so that a schema may refer to itself.
        self._names: dict[frozenset[int], str] = {}
        self._undefined: list[tuple[str, Schemas]] = []
        self._is_defining = False

    def arguments(self) -> str:
        sets = argument_sets(self._parameters)
        return self._rules.rule(" | ".join(map(self._arguments, sets)))

    def value(self, schemas: Schemas) -> str:
        if not self._may_nest(schemas):
            return self._whole(schemas)
        if (identity := frozenset(map(id, schemas))) not in self._names:
            self._names[identity] = self._rules.name()
            self._undefined.append((self._names[identity], schemas))
        # Only the outermost call defines rules, as references can nest deeper than Python's calls.
        if not self._is_defining:
            self._is_defining = True
            while self._undefined:
                name, each = self._undefined.pop()
                self._rules.define(name, self._alternatives(each))
            self._is_defining = False
        return self._names[identity]

    def _arguments(self, members: Members) -> str:
        branch = members.branch
        if not branch.keys and None in members.schemas and any(map(branch.values, UNENFORCED)):
            return self._whole([*branch.own_keywords(), {"type": "object"}])
        return self._object(members)

    def _alternatives(self, schemas: Schemas) -> str:
        spelt: list[str] = []
        others: list[Node] = []
        for branch in self._parameters.branches(schemas):
            types = set(branch.types)
            if branch.listed() is None:
                if branch.admits_objects and (branch.keys or self._maps_containers(branch)):
                    spelt.append(self._object(Members.of(branch, is_open=True)))
                    types.remove("object")
                if "array" in types and (array := self._array(branch)):
                    spelt.append(array)
                    types.remove("array")
            if types:
                others.append({"allOf": [*branch.own_keywords(), {"type": sorted(types)}]})
            if spelt:
                self._rules.skipped |= branch.unmade
        if not spelt:
            return self._whole(schemas)
        return " | ".join([*spelt, self._whole([{"anyOf": others}])] if others else spelt)

    def _may_nest(self, schemas: Schemas) -> bool:
        """Whether a value may be or hold an object with declared keys."""
        says_something = any(schema not in (True, {}) for schema in schemas)
        return says_something and bool(self._parameters.types_of(schemas) & {"object", "array"})

    def _maps_containers(self, branch: Branch) -> bool:
        return self._may_nest(branch.member(None)) and not any(map(branch.values, UNENFORCED))

    def _object(self, members: Members) -> str:
        rules = self._rules

        def member(key: str | None) -> str:
            if key is None:
                label = rules.excluding(_ANY_KEY, [_quoted(each) for each in members.branch.keys])
            else:
                label = rules.text(_quoted(key))
            return rules.rule(f"{label} {_COLON} {self.value(members.schemas[key])}")

        return rf"/\{{{_SPACE}/ {members.rule(rules, member, _COMMA)} /{_SPACE}\}}/"

    def _array(self, branch: Branch) -> str | None:
        """`None` where llguidance's own rule will do."""
        low, high = branch.bounds("minItems", "maxItems")
        # The last of these stands for all later items.
        places = branch.items()[:high]
        if not any(map(self._may_nest, places)) or low > (low if high is None else high):
            return None
        if not self._parameters.types_of(places[-1]):
            high = len(places := places[:-1])
        tail = ""
        if high != len(places):
            counts = max(low - len(places), 0), "" if high is None else high - len(places)
            tail = f"({_COMMA} {self.value(places[-1])}){{{counts[0]},{counts[1]}}}"
        for index, schemas in reversed(list(enumerate(places))):
            item = self._rules.rule(f"{_COMMA if index else ''} {self.value(schemas)} {tail}")
            tail = item if index < low else f"{item}?"
        return rf"/\[{_SPACE}/ {tail} /{_SPACE}\]/"

    def _whole(self, schemas: Schemas) -> str:
        schema = self._parameters.standalone({"allOf": list(schemas)} if schemas else {})
        if not self._rules.satisfiable(schema):
            self._rules.skipped.add("parameters")
            schema = {}
        return self._rules.json(schema)


def _quoted(key: str) -> str:
    return json.dumps(key, ensure_ascii=False)
