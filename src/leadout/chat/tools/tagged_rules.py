"""The grammar of arguments that are written between tags: strings raw, and the rest as JSON."""

from collections.abc import Callable
from functools import partial

from leadout.chat.conversation import Tool
from leadout.chat.tools.base import Rules
from leadout.chat.tools.json_rules import JsonRules
from leadout.chat.tools.members import Members, argument_sets
from leadout.chat.tools.schema import CHOICES, Branch, Parameters, Schemas
from leadout.chat.tools.values import written

_ANY_TEXT = "/(?s:.*)/"
_CONSTANTS = {"null": ["null"], "boolean": ["true", "false"]}


def tagged_arguments(
    rules: Rules, tool: Tool, layout: Callable[[str, str], str], *, any_key: str, value_end: str
) -> str:
    """`layout` makes an argument of the expressions for its key, and for its value and end."""
    parameters = Parameters(tool.parameters)
    values, sets = JsonRules(rules, parameters), argument_sets(parameters)
    textual = [
        {
            key
            for key, schemas in members.schemas.items()
            if "string" in parameters.types_of(schemas)
        }
        for members in sets
    ]

    def is_text_elsewhere(members: Members, key: str | None) -> bool:
        if key is None:
            return any(keys - members.branch.keys.keys() for keys in textual)
        pairs = zip(sets, textual, strict=True)
        return any((key if key in other.branch.keys else None) in keys for other, keys in pairs)

    def member(members: Members, key: str | None) -> str:
        schemas = members.schemas[key]
        if "string" in parameters.types_of(schemas):
            value = rules.text_before(value_end, _raw_text(rules, parameters, schemas))
        elif is_text_elsewhere(members, key):
            # llguidance would follow another shape's text past the end of this JSON, and so rule
            # this shape out.
            rules.skipped |= set(filter(members.branch.values, CHOICES))
            value = rules.text_before(value_end, _ANY_TEXT)
        else:
            value = f"{values.value(schemas)} {rules.tag(value_end)}"
        label = rules.excluding(any_key, members.branch.keys) if key is None else rules.text(key)
        return rules.rule(layout(label, value))

    options = [members.rule(rules, partial(member, members)) or '""' for members in sets]
    return rules.rule(" | ".join(options))


def _raw_text(rules: Rules, parameters: Parameters, schemas: Schemas) -> str:
    """For a value that may be a string."""
    branches = parameters.branches(schemas)
    options = [option for branch in branches for option in _spellings(rules, branch)]
    if not options:
        rules.skipped.add("parameters")
    # Numbers, arrays and objects have no pattern here, so beside them any text is let through.
    free = [b for b in branches if b.listed() is None and b.types - {"string", *_CONSTANTS}]
    if free:
        for branch in free if _ANY_TEXT in options else branches:
            rules.skipped |= {word for node in branch.own_keywords() for word in node} - {"type"}
    return _ANY_TEXT if free or not options or _ANY_TEXT in options else " | ".join(options)


def _spellings(rules: Rules, branch: Branch) -> list[str]:
    rules.skipped |= branch.unmade
    if (listed := branch.listed()) is not None:
        return [rules.text(written(value)) for value in listed]
    options = [rules.any_of(texts) for name, texts in _CONSTANTS.items() if name in branch.types]
    low, high = branch.bounds("minLength", "maxLength")
    if "string" in branch.types and (high is None or low <= high):
        # The value is raw text, and these are written for JSON strings, in another dialect.
        rules.skipped |= set(filter(branch.values, ("pattern", "format")))
        bounded = f"/(?s:.{{{low},{'' if high is None else high}}})/"
        options.append(bounded if low or high is not None else _ANY_TEXT)
    return options
