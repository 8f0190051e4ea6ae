"""The grammar of an object's members, in any order and each once.

A fixed order would lose arguments: a model that writes a later key first could never go back.
llguidance's rules take a 64-bit parameter, which here holds the keys given so far, so the grammar
grows with the number of keys and not with that of their orders.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from leadout.chat.tools.base import Rules
from leadout.chat.tools.schema import MOST_KEYS, Branch, Parameters, Schemas

_BITS = 64
# What an object's schema may say that the rules made here do not enforce.
UNENFORCED = ("patternProperties", "minProperties", "maxProperties", "const", "enum")


@dataclass(frozen=True)
class Members:
    """What an object may hold. The key `None` stands for all that are not declared."""

    branch: Branch
    schemas: Mapping[str | None, Schemas]

    @classmethod
    def of(cls, branch: Branch, *, is_open: bool, others: Sequence[Branch] = ()) -> "Members":
        """It may also hold the keys that `others` declare, unless it says what else it takes."""
        schemas: dict[str | None, Schemas] = {key: branch.member(key) for key in branch.keys}
        if is_open or branch.values("additionalProperties") or branch.values("patternProperties"):
            schemas[None] = branch.member(None)
        else:
            for other in others:
                schemas |= {key: other.member(key) for key in other.keys if key not in schemas}
        allowed = {k: each for k, each in schemas.items() if not any(s is False for s in each)}
        return cls(branch, allowed)

    def rule(self, rules: Rules, member: Callable[[str | None], str], separator: str = "") -> str:
        """`member` gives the expression for a key with its value."""
        rules.skipped |= self.branch.unmade | set(filter(self.branch.values, UNENFORCED))
        required = [member(key) for key in self.schemas if key in self.branch.required]
        optional = [key for key in self.schemas if key not in self.branch.required]
        # Required keys that find no bit come first, in order. Being required, they cannot be lost.
        fixed, required = required[:-_BITS], required[-_BITS:]
        declared = required + [member(key) for key in optional if key is not None]
        repeatable = declared[_BITS:] + [member(None) for key in optional if key is None]
        counted = declared[:_BITS]
        if not counted:
            return "".join(f"({each} ({separator} {each})*)?" for each in repeatable)

        one, rest = rules.name(), rules.name()
        options = [f"{m} {rest}::set_bit({n}) %if bit_clear({n})" for n, m in enumerate(counted)]
        rules.define(f"{one}::_", "\n | ".join(options + [f"{m} {rest}::_" for m in repeatable]))
        is_done = f" %if is_ones([0:{len(required)}])" if required else ""
        has_more = "" if repeatable else f" %if not(is_ones([0:{len(counted)}]))"
        rules.define(f"{rest}::_", f'""{is_done}\n | {separator} {one}::_{has_more}')
        members = rules.rule(f" {separator} ".join([*fixed, f"{one}::0x0"]))
        return members if required else f"{members}?"


def argument_sets(parameters: Parameters) -> list[Members]:
    """One for each shape. Unlike a JSON Schema, a function takes no other keys by default."""
    shapes = parameters.shapes
    # Arguments may satisfy several branches of `anyOf` at once.
    may_mix = not any(shape.values("oneOf") for shape in shapes)
    others = shapes if may_mix and len(shapes) * len(parameters.keys) <= MOST_KEYS else ()
    return [Members.of(shape, is_open=bool(shape.unmade), others=others) for shape in shapes]
