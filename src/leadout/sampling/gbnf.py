"""From llama.cpp's GBNF to llguidance's Lark.

llguidance parses it, but its own translation changes the language. Its lexer takes the longest
match, whereas GBNF has no lexer, so `root ::= line "."` with `line ::= [^\\n]+` could never end.
Here a grammar without recursion becomes one terminal, and in any other each character is one.
"""

import json
import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as syntax

_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_CHARACTER = r"\\x..|\\.|."
_CLASS_ITEM = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)


def to_lark(source: str) -> str:
    """Raises `ValueError`."""
    try:
        # The line break keeps the parser from reading past a backslash at the end.
        rules = syntax.GrammarParser().parse(_ESCAPE.sub(_shortened, source) + "\n")
        bodies = {name: rule.alternatives.simplify() for name, rule in rules.items()}
        # A name in capitals is a terminal's.
        letter = "r" if _is_recursive(bodies) else "R"
        names = {name: f"{letter}{index}" for index, name in enumerate(bodies)}
        lines = [f"{names[name]}: {_written(body, names)}" for name, body in bodies.items()]
    except syntax.GbnfToLarkError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("its brackets are nested too deeply") from None
    return "\n".join([f"start: {names['root']}", *lines])


def _is_recursive(bodies: Mapping[str, syntax.ASTNode]) -> bool:
    uses = {name: set(_references(body)) for name, body in bodies.items()}
    if missing := {"root"}.union(*uses.values()) - uses.keys():
        raise ValueError(f"the rule {min(missing)!r:.80} is not defined")
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False


def _references(node: syntax.ASTNode) -> Iterator[str]:
    if isinstance(node, syntax.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)


def _written(node: syntax.ASTNode, names: Mapping[str, str]) -> str:
    parts = [_written(child, names) for child in node.children()]
    match node:
        case syntax.RuleRefNode(name):
            return names[name]
        case syntax.RegexNode(pattern):
            return "/(?s:.)/" if pattern == "." else f"/{_class(pattern[1:-1])}/"
        case syntax.RepetitionNode(inner, least, most):
            # Lark allows 30 levels of brackets, so none is spent twice.
            item = parts[0] if isinstance(inner, syntax.AlternativeNode) else f"({parts[0]})"
            return f"{item}{{{least},{'' if most is None else most}}}"
        case syntax.AlternativeNode():
            return f"({' | '.join(parts)})"
        case syntax.LiteralNode(text):
            parts = [json.dumps(character, ensure_ascii=False) for character in _unescaped(text)]
    return " ".join(parts) or '""'


def _class(items: str) -> str:
    """Every character becomes its number, since `&&`, `--` and `~~` are operators in a regex."""
    negation = "^" * items.startswith("^")
    ranges = (
        "-".join(rf"\x{{{ord(_unescaped(end)):x}}}" for end in ends if end)
        for ends in _CLASS_ITEM.findall(items.removeprefix("^"))
    )
    return f"[{negation}{''.join(ranges)}]"


def _shortened(escape: re.Match[str]) -> str:
    """The parser would drop the zeros that a long escape begins with."""
    if not (digits := escape[2] or escape[3]):
        return escape[0]
    if (code := int(digits, 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise ValueError(f"{escape[0]} is not a character")
    return rf"\x{code:02x}" if code < 0x100 else chr(code)


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(
        lambda found: chr(int(found[1], 16)) if found[1] else _CONTROLS.get(found[4], found[4]),
        text,
    )
