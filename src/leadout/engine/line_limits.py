"""Ending an editor's suggestion with its block, or with the line at which its time is up."""

from leadout.sampling.params import SamplingParams


class LineLimits:
    """`n_indent` and `t_max_predict_ms`. As in llama.cpp, an empty line has too little indent."""

    def __init__(self, params: SamplingParams) -> None:
        self._least_indent = params.n_indent
        self._most_seconds = params.t_max_predict_ms / 1000
        # Of the current line. `None` on the first line, and once a line has its text.
        self._indent: int | None = None

    def end(self, text: str, seconds: float) -> int | None:
        """How much of the next token's text is kept, if the reply ends with it."""
        for place, character in enumerate(text if self._least_indent else ""):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                return place
            else:
                self._indent = 0 if character == "\n" else None
        return len(text) if 0 < self._most_seconds < seconds and "\n" in text else None
