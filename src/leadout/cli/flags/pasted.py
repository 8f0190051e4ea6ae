"""YAML that was copied from a web page, with a Markdown fence and no-break spaces.

Every replacement keeps the text's length, so a token's place is the same before and after.
"""

import re

import yaml

_NO_BREAK = "\N{NO-BREAK SPACE}"
_FENCE = re.compile(r"^```(?=\w*[^\S\n]*$)", re.MULTILINE)


def repaired(source: str) -> str:
    """Sound YAML stays as it is, and so does a quoted value. It may raise `yaml.YAMLError`."""
    unfenced = _FENCE.sub("###", source)
    spaced = unfenced.replace(_NO_BREAK, " ")
    if spaced == source:
        return source
    strict, loose = _outline(unfenced), _outline(spaced)
    is_sound = strict is not None and loose in (strict, None)
    if not is_sound and " " not in source:  # the page turned every space, so none was meant
        source = source.replace(_NO_BREAK, " ")
    text = unfenced if is_sound else spaced
    characters = list(text)
    for token in yaml.scan(text, yaml.SafeLoader):
        if isinstance(token, yaml.ScalarToken) and token.style in ("'", '"'):
            assert token.start_mark and token.end_mark
            place = slice(token.start_mark.index, token.end_mark.index)
            characters[place] = source[place]
    return "".join(characters)


def _outline(text: str) -> list[tuple[type, str]] | None:
    """Its tokens, which change with the kind of a space only where that stands outside a value."""
    try:
        return [
            (type(token), str(getattr(token, "value", "")).replace(_NO_BREAK, " "))
            for token in yaml.scan(text, yaml.SafeLoader)
        ]
    except yaml.YAMLError:
        return None
