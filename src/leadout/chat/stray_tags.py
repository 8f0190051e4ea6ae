"""Whether an answer's prose quotes the tag that closes a reasoning, or the model let it slip."""

import re

from leadout.chat.reasoning import THINK_CLOSE, THINK_OPEN
from leadout.chat.scanner import Reading, Scanner

_MARKS = re.compile(rf'{THINK_OPEN}|{THINK_CLOSE}|\\.|["\n]')
# Stands for the tag, between the characters on either side of it.
_TAG = "\0"
_MENTION = re.compile(
    r"""
    [(\[\u2018\u201c\u00ab\u300c]\0         # after an opening bracket or quotation mark
    | (['*_])\0\1                           # between quotes or marks of emphasis
    | (?<![^\W\d][.!?])[ \t]\0(?!\w)        # as a word, but not after a sentence
    | \s\0[ ][a-z]                          # as a sentence's first word
    """,
    re.VERBOSE,
)
_BEFORE, _AFTER = 3, 2


class Prose:
    """The text is only read when it is asked about, as most answers never need that."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._last = ""
        self._follows_opening_tag = self._in_quotes = False

    def add(self, text: str) -> None:
        self._unread.append(text)
        self._last = (self._last + text)[-_BEFORE:]

    def quotes_tag(self, scanner: Scanner) -> Reading[bool]:
        """Of a tag between the text so far and what `scanner` has yet to read.

        It is quoted if it ends a pair, lies within double quotes, or is a word of a sentence.
        """
        for mark in _MARKS.findall("".join(self._unread)):
            if mark in (THINK_OPEN, THINK_CLOSE):
                self._follows_opening_tag = mark == THINK_OPEN
            elif mark in ('"', "\n"):
                self._in_quotes = mark == '"' and not self._in_quotes
        self._unread.clear()
        if self._follows_opening_tag or self._in_quotes:
            return True
        after = yield from scanner.upcoming(_AFTER)
        return bool(_MENTION.search(self._last + _TAG + after))
