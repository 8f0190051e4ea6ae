"""YAML files whose scalars keep their spelling.

YAML 1.1 reads the revision 07614121 as an octal number and 12.10 as 12.1. Here a scalar stays text
until the flag that takes it says what it is.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from leadout.cli.flags import pasted, values
from leadout.errors import OptionError

# Counted after aliases are expanded.
MAX_VALUES = 10_000

_TAG = "tag:yaml.org,2002:"
_DECIMAL = re.compile(r"[+-]?[0-9]*\.[0-9]*")


class Unquoted(str):
    """A scalar written without quotes, which may stand for a number or a boolean."""


def read_mapping(path: str) -> dict[str, Any]:
    """The file's top-level mapping, made of dicts, lists, strings and `None`."""
    try:
        source = values.file_text(path)
    except ValueError as error:
        raise OptionError(str(error)) from None
    try:
        root = yaml.compose(pasted.repaired(source), yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("expected lines of the form `key: value`")
        mapping: dict[str, Any] = _convert(root, 0, iter(range(1, MAX_VALUES + 1)))
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if r"'\t'" in problem:
            problem = "indent with spaces, not tabs"
        raise OptionError(f"{path}{line}: not valid YAML: {problem}") from None
    except RecursionError:
        raise OptionError(f"{path}: nested over {values.MAX_NESTING} deep") from None
    except (yaml.YAMLError, ValueError) as error:
        raise OptionError(f"{path}: {' '.join(str(error).split())}") from None
    return mapping


def as_json(value: Any) -> Any:
    """`value` with its unquoted numbers and booleans decoded."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value.isalpha():
        return values.BOOLEANS.get(value.lower(), value)
    if _DECIMAL.fullmatch(value) and any(map(str.isdigit, value)):
        return float(value)
    return values.json_or_text(value)


def _convert(node: yaml.Node, depth: int, budget: Iterator[int]) -> Any:
    if depth > values.MAX_NESTING:
        raise ValueError(f"nested over {values.MAX_NESTING} deep")
    if next(budget, None) is None:
        raise ValueError(f"holds over {MAX_VALUES} values")
    line = node.start_mark.line + 1
    if not node.tag.startswith(_TAG) or node.tag.startswith(f"{_TAG}python"):
        raise ValueError(f"line {line} has the tag {node.tag}, which is not supported")
    if isinstance(node, yaml.ScalarNode):
        if node.tag == f"{_TAG}null":
            return None
        return node.value if node.style else Unquoted(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_convert(item, depth + 1, budget) for item in node.value]
    mapping: dict[str, Any] = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"the mapping at line {line} has a key that is not text")
        value = _convert(item, depth + 1, budget)
        if key.tag != f"{_TAG}merge":
            mapping[key.value] = value
            continue
        for inherited in value if isinstance(value, list) else [value]:
            if not isinstance(inherited, dict):
                raise ValueError(f"the mapping at line {line} merges something that is not one")
            mapping = inherited | mapping
    return mapping
