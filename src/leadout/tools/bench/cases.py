"""The questions of the loop benchmark, and how a right answer is known."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from leadout.errors import OptionError
from leadout.tools.bench.sizing import Messages
from leadout.tools.bench.text import printable

MAX_CASES = 200
_KEYS = ("name", "system", "prompt", "expect", "pattern")
_FLAGS = re.IGNORECASE | re.DOTALL


@dataclass(frozen=True)
class Case:
    name: str
    messages: Messages
    expected: re.Pattern[str] | None


_CACHE = """\
Several threads share one instance of this class. In production `load` sometimes runs twice for \
one key, and callers end up holding different objects. What is the bug, and how would you fix it?

```python
import threading


class Cache:
    def __init__(self, load):
        self._load = load
        self._items = {}
        self._lock = threading.Lock()

    def get(self, key):
        with self._lock:
            if key in self._items:
                return self._items[key]
        value = self._load(key)
        self._items[key] = value
        return value
```"""

# "A race" is not enough, since the question implies one: the answer must place it at the lock.
_GAP = r"(?:[^.\n]|\.(?=\w)){0,100}?"
_LOCK = (
    r"(?:\b_?lock(?:ed|ing)?\b|\bcritical section|\bmutex|`with\b|\bwith[- ](?:block|statement))"
)
_WRITE = (
    r"(?:\b(?:writ|stor|assign|insert|updat|sav|set|populat|add|comput)\w*|\b_?load\w*|_items\[)"
)
_NOT = r"(?:\bnot|n['\u2019]t|\bnever|\bno longer)"
_HELD = r"(?:held|hold|protect|guard|cover|synchroni[sz]|inside|within|under)"
_OUTSIDE = (
    rf"(?:\boutside|\bwithout|{_NOT}\W+(?:\w+\W+){{0,2}}{_HELD}|\bafter (?:releas|leav|exit))"
)
_NAMES_THE_BUG = "|".join(
    (
        rf"{_WRITE}{_GAP}{_OUTSIDE}{_GAP}{_LOCK}",
        rf"{_OUTSIDE}{_GAP}{_LOCK}{_GAP}{_WRITE}",
        rf"{_LOCK}{_GAP}(?:{_NOT}\W+{_HELD}|\bonly\W+(?:\w+\W+)?{_HELD}|\b{_HELD}\w*\W+only\b)",
        rf"(?:{_LOCK}{_GAP}\b(?:releas|drop)|\b(?:releas|drop){_GAP}{_LOCK})"
        rf"{_GAP}\b(?:before|between|too (?:early|soon))",
        rf"{_WRITE}{_GAP}\b(?:after|once)\b{_GAP}{_LOCK}{_GAP}\b(?:releas|drop)",
        rf"\bun(?:locked|protected|guarded|synchroni[sz]ed)\W+{_WRITE}",
        rf"{_WRITE}{_GAP}\b(?:is|are)\W+un(?:locked|protected|guarded|synchroni[sz]ed)",
        rf"\bmove{_GAP}{_WRITE}{_GAP}\b(?:inside|into|under|within){_GAP}{_LOCK}",
    )
)

CACHE_RACE = Case(
    "cache-race", [{"role": "user", "content": _CACHE}], re.compile(_NAMES_THE_BUG, _FLAGS)
)


def parse_cases(document: Mapping[str, Any], source: str) -> list[Case]:
    """`document` holds only mappings, lists, None and text: a number keeps its spelling."""
    try:
        if (version := document.get("version") or "1") != "1":
            raise ValueError(f"this Leadout reads version 1, not {version!r}")
        _check_keys(document, ("version", "cases"))
        entries = document.get("cases")
        if not isinstance(entries, list) or not 1 <= len(entries) <= MAX_CASES:
            raise ValueError(f"`cases` must be a list of 1 to {MAX_CASES} cases")
    except ValueError as error:
        raise OptionError(printable(f"{source}: {error}")) from None
    cases: dict[str, Case] = {}
    for number, entry in enumerate(entries, 1):
        try:
            case = _case(entry, f"case-{number}")
            if cases.setdefault(case.name, case) is not case:
                raise ValueError(f"an earlier case has the name {case.name!r}")
        except ValueError as error:
            raise OptionError(printable(f"{source}, case {number}: {error}")) from None
    return list(cases.values())


def _case(entry: object, default_name: str) -> Case:
    if not isinstance(entry, dict):
        raise ValueError("expected lines such as `prompt: ...`")
    _check_keys(entry, _KEYS)
    name, system, prompt, pattern = (
        _text(key, entry.get(key)) for key in ("name", "system", "prompt", "pattern")
    )
    if not prompt.strip():
        raise ValueError("`prompt` is missing")
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": prompt})
    expect = entry.get("expect")
    phrases = [_text("expect", item) for item in (expect if isinstance(expect, list) else [expect])]
    ways = [_phrase_pattern(phrase) for phrase in phrases if phrase.strip()]
    if pattern.strip():
        ways.insert(0, pattern.strip())
    try:
        expected = re.compile("|".join(ways), _FLAGS) if ways else None
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"`pattern` is not a regular expression: {error}") from None
    if expected and expected.search(""):
        raise ValueError("`pattern` matches even an empty answer")
    return Case(name.strip() or default_name, messages, expected)


def _phrase_pattern(phrase: str) -> str:
    """Any white space matches any other, and `42` is found in neither `1420` nor `42.5`."""
    words = phrase.split()
    before = r"(?<![a-z0-9])(?<![0-9][.,])" if words[0][0].isdigit() else ""
    after = r"(?![0-9]|[.,][0-9])" if words[-1][-1].isdigit() else ""
    if words[0][0].isascii() and words[0][0].isalpha():
        before = "(?<![a-z0-9])"
    if words[-1][-1].isascii() and words[-1][-1].isalpha():
        after = "(?![a-z0-9])"
    return before + r"\s+".join(map(re.escape, words)) + after


def _text(key: str, value: object) -> str:
    if value is not None and not isinstance(value, str):
        raise ValueError(f"`{key}` must be text; put it in quotes")
    # YAML reads JSON's escaped surrogate pairs as two halves.
    return (value or "").encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _check_keys(mapping: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for key in mapping:
        if key not in known:
            raise ValueError(f"unknown key {key!r}; the keys are {', '.join(known)}")
