"""Whether an answer has reached a place inside Markdown code, where a call is only quoted."""

import re

_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# A fence may stand in a list or a quotation.
_FENCE = re.compile(r"(?:[\s>]|[-*+] |\d{1,9}[.)] )*+(`{3,}+(?=[^`]*$)|~{3,}+)(.*)", re.DOTALL)
_TICKS = re.compile(r"(?<!\\)(\\*+)(`++)")


class MarkdownCode:
    """The text is only read when it is asked about, as most answers never need that."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._at_line_start = self._follows_blank_line = True
        self._fence = ""
        # A call on the fence's own line may have the closing run right behind it.
        self._fence_is_inline = False
        self._is_indented = False
        # The length of the run of backticks that would close the span.
        self._span = 0

    def add(self, text: str) -> None:
        self._unread.append(text)

    def is_open(self) -> bool:
        for line in _LINE.findall("".join(self._unread)):
            if self._fence_is_inline and self._fence in line:
                line = line.partition(self._fence)[2]
                self._fence, self._fence_is_inline, self._at_line_start = "", False, False
            was_fenced = bool(self._fence)
            if self._at_line_start:
                self._begin_line(line)
            if self._fence and not was_fenced:
                self._fence_is_inline = not line.endswith("\n")
            if not (was_fenced or self._fence or self._is_indented):
                self._follow_spans(line)
            self._at_line_start = line.endswith("\n")
        self._unread.clear()
        return bool(self._fence or self._span or (self._is_indented and not self._at_line_start))

    def _begin_line(self, line: str) -> None:
        is_blank = line.isspace() and line.endswith("\n")
        if fence := _FENCE.match(line):
            self._pass_fence(*fence.groups())
        elif is_blank:
            self._span = 0
        else:
            may_be = not self._fence and (self._follows_blank_line or self._is_indented)
            self._is_indented = may_be and line.startswith(("    ", "\t"))
        self._follows_blank_line = is_blank

    def _pass_fence(self, run: str, rest: str) -> None:
        if not self._fence:
            self._fence, self._span, self._is_indented = run, 0, False
        elif run.startswith(self._fence) and not rest.strip():
            self._fence = ""

    def _follow_spans(self, line: str) -> None:
        for slashes, ticks in _TICKS.findall(line):
            if not self._span:
                self._span = len(ticks) - len(slashes) % 2
            elif len(ticks) == self._span:
                self._span = 0
