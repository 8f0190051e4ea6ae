"""Log-probabilities, in the shapes of chat completions, of completions and of vLLM's prompts."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from leadout.backends.scores import Logprobs
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.interface import Token

# JSON has no infinity; OpenAI writes this for a token that cannot occur.
_LOWEST_LOGPROB = -9999.0

# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def token_logprobs(tokenizer: Tokenizer, token: Token) -> dict[str, Any]:
    assert token.logprobs is not None
    return {
        **_logprob(tokenizer, token.id, token.logprobs.chosen),
        "top_logprobs": [_logprob(tokenizer, *rival) for rival in token.logprobs.top],
    }


class LogprobColumns:
    """One choice's log-probabilities as completions give them, a run of tokens at a time."""

    def __init__(self, tokenizer: Tokenizer, rivals: int) -> None:
        self._tokenizer = tokenizer
        self._rivals = rivals
        self._offset = 0

    def of(self, tokens: Iterable[tuple[int, Logprobs | None]]) -> dict[str, list[Any]]:
        """A prompt's first token has no scores, since nothing predicts it."""
        rows = []
        for token, scores in tokens:
            text = self._tokenizer.decode([token])
            chosen, top = None, dict[str, float]()
            if scores:
                chosen = max(_LOWEST_LOGPROB, scores.chosen)
                for rival, logprob in (*scores.top[: self._rivals], (token, chosen)):
                    # Parts of characters all read as U+FFFD. The likeliest comes first, and stays.
                    top.setdefault(self._tokenizer.decode([rival]), max(_LOWEST_LOGPROB, logprob))
            rows.append((text, chosen, top or None, self._offset))
            self._offset += len(text)
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}


def ranked_prompt_logprobs(
    tokenizer: Tokenizer, prompt: Sequence[int], scores: Sequence[Logprobs], rivals: int
) -> list[dict[int, dict[str, Any]] | None]:
    """By token id, with the prompt's own token first."""

    def entry(token: int, logprob: float, rank: int) -> dict[str, Any]:
        text = tokenizer.decode([token])
        return {"logprob": max(_LOWEST_LOGPROB, logprob), "rank": rank, "decoded_token": text}

    places: list[dict[int, dict[str, Any]] | None] = [None]
    for token, score in zip(prompt[1:], scores, strict=True):
        place = {token: entry(token, score.chosen, score.rank)}
        for rank, (rival, logprob) in enumerate(score.top[:rivals], 1):
            place[rival] = entry(rival, logprob, rank)
        places.append(place)
    return places


def _logprob(tokenizer: Tokenizer, token: int, logprob: float) -> dict[str, Any]:
    text = tokenizer.decode([token])
    data = list(text.encode())
    if "\ufffd" in text:  # the token holds only part of a character
        spelling = tokenizer.inner.id_to_token(token) or ""
        if fallback := _FALLBACK_BYTE.fullmatch(spelling):
            data = [int(fallback[1], 16)]
        elif set(spelling) <= _BYTE_OF.keys():
            data = [_BYTE_OF[character] for character in spelling]
    return {"token": text, "logprob": max(_LOWEST_LOGPROB, logprob), "bytes": data}
