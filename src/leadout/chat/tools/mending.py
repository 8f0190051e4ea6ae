"""Mending the slips that models make in JSON, where only one reading is possible."""

import json
import re

from leadout.chat.scanner import Sink

_IN_STRING = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|["\\\x00-\x1f]')
_OUTSIDE = re.compile(r'"|,(?=\s*+[]}])|True|False|None')
_REPLACEMENTS = {",": "", "True": "true", "False": "false", "None": "null", '"': '"'}
# Ends that the next piece may complete.
_UNDECIDED_IN_STRING = re.compile(r"\\(?:u[0-9a-fA-F]{0,3})?\Z")
_UNDECIDED_OUTSIDE = re.compile(r"(?:,\s*+|[TFN][a-z]{0,3})\Z")


class JsonMender:
    """Raw line breaks and stray backslashes in strings, trailing commas and Python's constants.

    Valid JSON passes unchanged. The text must end with a bracket, or its end may be held back.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held = [""]
        self._in_string = False

    def add(self, text: str) -> None:
        if self._held[0].startswith(",") and text.isspace():
            self._held.append(text)  # reading a long run again for each piece would be quadratic
            return
        text = "".join(self._held) + text
        pieces, place = [], 0
        while found := (_IN_STRING if self._in_string else _OUTSIDE).search(text, place):
            undecided = _UNDECIDED_IN_STRING if self._in_string else _UNDECIDED_OUTSIDE
            if undecided.match(text, found.start()):
                break
            pieces += [text[place : found.start()], self._mended(found[0])]
            place = found.end()
            self._in_string ^= found[0] == '"'
        undecided = _UNDECIDED_IN_STRING if self._in_string else _UNDECIDED_OUTSIDE
        end = tail.start() if (tail := undecided.search(text, place)) else len(text)
        self._held = [text[end:]]
        if mended := "".join(pieces) + text[place:end]:
            self._sink(mended)

    def _mended(self, found: str) -> str:
        if not self._in_string:
            return _REPLACEMENTS[found]
        return found if found == '"' or len(found) > 1 else json.dumps(found)[1:-1]
