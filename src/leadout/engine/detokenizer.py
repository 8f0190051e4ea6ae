"""From tokens to text, one token at a time, with stop strings."""

from collections.abc import Sequence

from leadout.checkpoints.tokenizer import REPLACEMENT, Tokenizer
from leadout.sampling.params import SamplingParams

# Tokens that are still no text after this many are invalid bytes, and are let go.
_MOST_PENDING = 16


class Detokenizer:
    """A token's text can depend on the one before it, and a character can span several."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._pending: list[int] = []
        self._follow(prompt[-1:])

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._pending.append(token)
        text = self.incomplete()
        if text.endswith(REPLACEMENT) and len(self._pending) < _MOST_PENDING:
            return ""
        self._follow(self._pending)
        self._pending = []
        return text

    def incomplete(self) -> str:
        """What the tokens that are held back decode to as they stand."""
        return self._tokenizer.decode([*self._before, *self._pending])[self._before_length :]

    def _follow(self, tokens: Sequence[int]) -> None:
        text = self._tokenizer.decode(tokens)
        if text.endswith(REPLACEMENT):  # those bytes could join the next ones
            text = self._tokenizer.decode(tokens := self._tokenizer.word)
        self._before: Sequence[int] = tokens
        self._before_length: int = len(text)


class StopStrings:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, params: SamplingParams) -> None:
        self._stops = params.stop
        self._include = params.include_stop_str_in_output
        self.held = ""

    def add(self, text: str, *, may_stop: bool) -> tuple[str, str | None]:
        """The text to release, and the stop string that was completed first, if any."""
        if not self._stops:
            return text, None
        earlier, text = len(self.held), self.held + text
        found = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(earlier - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start, stop = min(found)
            self.held = ""
            return text[: end if self._include else start], stop
        hold_from = next(
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        self.held = text[hold_from:]
        return text[:hold_from], None
