"""An option's choices, read from its type, so that checks and help texts never restate them."""

from collections.abc import Sequence
from typing import Literal, get_args, get_origin


def choices(annotation: object) -> tuple[str, ...]:
    """The words of a `Literal`, or of a union that holds one. Any other type has none."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(word for part in get_args(annotation) for word in choices(part))


def in_words(words: Sequence[str]) -> str:
    """As in "auto, cpu or cuda"."""
    return f"{', '.join(words[:-1])} or {words[-1]}"
