"""Which of a repository's GGUF files the CHOICE in REPOSITORY:CHOICE stands for."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from leadout.errors import CheckpointError

_NAME = re.compile(r"(.*?)(?:-[0-9]{5}-of-([0-9]{5}))?\.gguf")
# llama.cpp passes over the same words, in the same case.
_COMPANION = re.compile("mmproj|imatrix|mtp-|eagle3-|dspark-")


class Variant(NamedTuple):
    """One model: a file, or all the parts of a split one."""

    # Its path without the part's number and the suffix.
    stem: str
    parts: tuple[str, ...]
    nbytes: int


def variants(sizes: Mapping[str, int]) -> list[Variant]:
    """The complete ones among these files, smallest first."""
    found = []
    for name in sizes:
        path, match = PurePosixPath(name), _NAME.fullmatch(name)
        if not match or not name.isprintable() or path.is_absolute() or ".." in path.parts:
            continue
        stem, count = match[1], int(match[2] or 0)
        if count and not name.endswith(f"-00001-of-{count:05}.gguf"):
            continue
        parts = [f"{stem}-{n + 1:05}-of-{count:05}.gguf" for n in range(count)] or [name]
        if all(part in sizes for part in parts):
            found.append(Variant(stem, tuple(parts), sum(sizes[part] for part in parts)))
    return sorted(found, key=lambda variant: (variant.nbytes, variant.parts))


def matching(offered: list[Variant], choice: str, *, drafter: bool = False) -> list[Variant]:
    """`choice` is a file's path, a quantisation's name, or empty for all."""
    if choice.endswith(".gguf"):
        return [variant for variant in offered if choice in variant.parts]
    models = [each for each in offered if not _COMPANION.search(_file(each))]
    # A repository may hold a model beside its drafter, in the same types.
    models = [each for each in models if ("dflash" in _file(each).lower()) == drafter] or models
    if not choice:
        return models
    # llama.cpp takes the first path that holds the name, and so may give BF16 for F16.
    name = f"(?<![a-z0-9]){re.escape(choice)}"
    for pattern in (f"(?<!UD-){name}$", f"{name}$", f"{name}[./-]"):
        if found := [each for each in models if re.search(pattern, each.stem, re.IGNORECASE)]:
            return found
    return []


def choose(repository: str, offered: list[Variant], choice: str, drafter: bool) -> Variant:
    found = matching(offered, choice, drafter=drafter)
    if len(found) == 1:
        return found[0]
    if not offered:
        raise CheckpointError(f"{repository} has no complete GGUF file")
    problem = "several GGUF files" if found else "no GGUF file"
    rows = (f"\n{each.nbytes / 1e9:9.2f} GB  {each.parts[0]}" for each in found or offered)
    raise CheckpointError(
        f"{repository} has {problem}{f' for {choice}' if choice else ''}; "
        f"choose one of these as {repository}:QUANT or {repository}:FILE{''.join(rows)}"
    )


def _file(variant: Variant) -> str:
    return variant.parts[0].rpartition("/")[2]
