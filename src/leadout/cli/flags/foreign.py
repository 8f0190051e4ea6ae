"""The flags of other engines that have no effect or are refused, as `foreign.toml` lists them."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.resources import files

from leadout.cli.flags import values
from leadout.cli.flags.parser import Flag

_SHAPES = {
    "switches": Flag("", values.boolean, harmless=("false",)),
    "valued": Flag(""),
    "optional": Flag("", takes="optional"),
    "lists": Flag("", takes="many"),
}


def _flags(group: Mapping[str, str]) -> Iterator[Flag]:
    for kind, entries in group.items():
        if kind == "refusal":
            continue
        for entry in entries.split():
            spellings, _, harmless = entry.partition("=")
            yield replace(
                _SHAPES[kind],
                spellings=spellings.replace(",", " "),
                has_effect=False,
                refusal=group.get("refusal", ""),
                harmless=tuple(harmless.split("|")) if harmless else _SHAPES[kind].harmless,
            )


_GROUPS = tomllib.loads(files(__package__).joinpath("foreign.toml").read_text(encoding="utf-8"))
FOREIGN = tuple(flag for group in _GROUPS.values() for flag in _flags(group))
