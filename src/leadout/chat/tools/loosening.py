"""Taking out of a tool's schema what llguidance cannot enforce, keyword by keyword.

Each part is tried alone, without the schemas inside it, so the time grows with the schema's size.
"""

import json
from collections.abc import Mapping
from typing import Any

import llguidance

from leadout.chat.tools.schema import Parameters, resolved

LENIENT = {"lenient": True, "coerce_one_of": True}

_ANNOTATIONS = frozenset(
    {"description", "title", "default", "examples", "$comment", "$id", "$schema"}
)
# Keywords by what holds their schemas. `items` takes either form.
_BY_NAME = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_IN_A_LIST = frozenset({"anyOf", "oneOf", "allOf", "prefixItems", "items"})
_ALONE = frozenset({"items", "additionalProperties", "additionalItems"})
# A trial takes about a millisecond. What is left after this many is skipped untried.
_MOST_TRIALS = 2048


class Loosener:
    def __init__(self) -> None:
        self.skipped: set[str] = set()
        self._verdicts: dict[str, bool] = {}
        self._parts: dict[str, bool] = {}

    def loosened(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        kept = self._node(schema, schema)
        # Parts that hold alone may contradict each other. Any arguments are then taken.
        failed, warnings = _validated(json.dumps(kept | {"type": "object", "x-guidance": LENIENT}))
        if failed or _rules_out_an_argument(Parameters(kept)):
            self.skipped.add("parameters")
            return {"additionalProperties": True}
        # It is enforced as `anyOf`, which is the same only if no two of its branches overlap.
        if any("oneOf" in warning for warning in warnings):
            self.skipped.add("oneOf")
        if "$ref" in schema.keys() - kept.keys():
            kept.setdefault("additionalProperties", True)
        return kept

    def satisfiable(self, schema: Mapping[str, Any]) -> bool:
        text = json.dumps({**schema, "x-guidance": LENIENT})
        if text not in self._parts:
            self._parts[text] = not _validated(text)[0]
        return self._parts[text]

    def _schema(self, node: object, root: Mapping[str, Any], keyword: str) -> Any:
        if isinstance(node, Mapping):
            return self._node(node, root)
        if not isinstance(node, bool):
            self.skipped.add(keyword)
        return False if node is False else {}

    def _node(self, node: Mapping[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        plain: dict[str, Any] = {}
        for keyword, value in node.items():
            if keyword in _BY_NAME and isinstance(value, Mapping):
                if keyword != "patternProperties" or self._holds(
                    {keyword: dict.fromkeys(value, True)}
                ):
                    kept[keyword] = {k: self._schema(v, root, keyword) for k, v in value.items()}
            elif keyword in _IN_A_LIST and isinstance(value, list) and value:
                kept[keyword] = [self._schema(each, root, keyword) for each in value]
            elif keyword in _ALONE and isinstance(value, Mapping):
                kept[keyword] = self._node(value, root)
            elif keyword == "$ref":
                if isinstance(resolved(root, value), Mapping | bool):
                    kept[keyword] = value
            elif keyword == "required":
                if isinstance(value, list):
                    kept[keyword] = [name for name in value if isinstance(name, str)]
            elif keyword not in _ANNOTATIONS:
                plain[keyword] = value
        kept |= self._enforceable(plain)
        self.skipped |= node.keys() - kept.keys() - _ANNOTATIONS
        return kept

    def _enforceable(self, keywords: dict[str, Any]) -> dict[str, Any]:
        if self._holds(keywords):
            return keywords
        kept: dict[str, Any] = {}
        for keyword in sorted(keywords, key=lambda keyword: keyword != "type"):
            if self._holds(tried := {**kept, keyword: keywords[keyword]}):
                kept = tried
        return kept

    def _holds(self, schema: Mapping[str, Any]) -> bool:
        text = json.dumps(schema)
        if text not in self._verdicts:
            if len(self._verdicts) >= _MOST_TRIALS:
                return False
            self._verdicts[text] = not _validated(text)[0]
        return self._verdicts[text]


def _rules_out_an_argument(parameters: Parameters) -> bool:
    """Whether one part declares a key that another forbids, as `additionalProperties` can."""
    declared, allowed = set(), set()
    for shape in parameters.shapes:
        declared |= {key for key in shape.keys if any(s is not False for s in shape.member(key))}
        allowed |= {key for key in shape.keys if not shape.forbids(key)}
    return not declared <= allowed


def _validated(schema: str) -> tuple[bool, list[str]]:
    """Whether it failed to compile, and the messages."""
    grammar = llguidance.LLMatcher.grammar_from_lark("start: %json " + schema)
    return llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
