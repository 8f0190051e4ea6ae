"""Log-probabilities, in the shapes of chat completions, of completions and of vLLM's prompts."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from leadout.backends.scores import Logprobs
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.detokenizer import Detokenizer
from leadout.engine.interface import Token

# JSON has no infinity; OpenAI writes this for a token that cannot occur.
_LOWEST_LOGPROB = -9999.0


def token_logprobs(tokenizer: Tokenizer, token: Token) -> dict[str, Any]:
    assert token.logprobs is not None
    return {
        **_logprob(tokenizer, token.id, token.logprobs.chosen),
        "top_logprobs": [_logprob(tokenizer, *rival) for rival in token.logprobs.top],
    }


class LogprobColumns:
    """One choice's log-probabilities as completions give them, a run of tokens at a time.

    A token's offset is that of the character in which it begins, in the choice's text.
    """

    def __init__(self, tokenizer: Tokenizer, rivals: int) -> None:
        self._tokenizer = tokenizer
        self._rivals = rivals
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []
        # The characters that have been released, those held back after them for a stop string,
        # and the bytes after those, which end within a character.
        self._released, self._held, self._pending = 0, 0, b""

    def echo(
        self,
        prompt: Sequence[int],
        scores: Sequence[Logprobs],
        text: str | None,
        *,
        add_special_tokens: bool,
    ) -> None:
        """`text` is what the prompt was encoded from, if it was not given as tokens."""
        if text is None:
            detokenizer = Detokenizer(self._tokenizer, (), skip_special=False)
            starts = [self._pass(token, detokenizer.add(token)) for token in prompt]
            text = self._tokenizer.decode(prompt)
        else:
            starts = self._tokenizer.starts(text, add_special_tokens=add_special_tokens)
        spans = pairwise([*starts, len(text)])
        # Nothing predicts the first token.
        for token, score, (start, end) in zip(prompt, [None, *scores], spans, strict=True):
            shown = self._tokenizer.piece_text(token)
            # SentencePiece puts a space before a text, which is no part of it.
            shown = shown[1:] if shown == f" {text[start:end]}" else shown
            self._add(token, shown, score, start)
        self._released, self._pending = len(text), b""

    def of(self, tokens: Iterable[Token]) -> dict[str, list[Any]]:
        """The columns of these tokens, after those of an echo that has not been given yet."""
        for token in tokens:
            start = self._pass(token.id, token.text, token.held)
            self._add(token.id, self._tokenizer.piece_text(token.id), token.logprobs, start)
        rows, self._rows = self._rows, []
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _pass(self, token: int, released: str, held: int = 0) -> int:
        """Move past a token, and return its offset."""
        start = self._released + self._held + len(self._pending.decode(errors="ignore"))
        if released or held != self._held:
            self._released, self._held, self._pending = self._released + len(released), held, b""
        elif token not in self._tokenizer.special_ids:
            piece = self._tokenizer.piece(token)
            # A lone space that releases nothing is the one that SentencePiece puts before a text.
            self._pending += b"" if piece == b" " else piece
        return start

    def _add(self, token: int, text: str, scores: Logprobs | None, start: int) -> None:
        chosen, top = None, dict[str, float]()
        if scores:
            chosen = max(_LOWEST_LOGPROB, scores.chosen)
            for rival, logprob in (*scores.top[: self._rivals], (token, chosen)):
                # Parts of characters all read as U+FFFD. The likeliest comes first, and stays.
                name = text if rival == token else self._tokenizer.piece_text(rival)
                top.setdefault(name, max(_LOWEST_LOGPROB, logprob))
        self._rows.append((text, chosen, top or None, start))


def ranked_prompt_logprobs(
    tokenizer: Tokenizer, prompt: Sequence[int], scores: Sequence[Logprobs], rivals: int
) -> list[dict[int, dict[str, Any]] | None]:
    """By token id, with the prompt's own token first."""

    def entry(token: int, logprob: float, rank: int) -> dict[str, Any]:
        text = tokenizer.piece_text(token)
        return {"logprob": max(_LOWEST_LOGPROB, logprob), "rank": rank, "decoded_token": text}

    places: list[dict[int, dict[str, Any]] | None] = [None]
    for token, score in zip(prompt[1:], scores, strict=True):
        place = {token: entry(token, score.chosen, score.rank)}
        for rank, (rival, logprob) in enumerate(score.top[:rivals], 1):
            place[rival] = entry(rival, logprob, rank)
        places.append(place)
    return places


def _logprob(tokenizer: Tokenizer, token: int, logprob: float) -> dict[str, Any]:
    text, data = tokenizer.piece_text(token), tokenizer.piece(token)
    return {"token": text, "logprob": max(_LOWEST_LOGPROB, logprob), "bytes": list(data)}
