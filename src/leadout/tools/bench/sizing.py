"""Prompts of a given length, as the server counts it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from leadout.tools.bench.client import Client, FailedRequestError
from leadout.tools.bench.results import ServerInfo

Messages = list[dict[str, str]]

_PROBE_WORDS = 300
_TOKENS_PER_WORD = 1.5
_MAX_SEARCH_STEPS = 12


class Sizer:
    def __init__(self, client: Client, server: ServerInfo, note: Callable[[str], None]) -> None:
        self._client, self._server, self._note = client, server, note
        self._can_tokenize = True

    async def count(self, messages: Messages) -> int | None:
        """With the chat template. None where the server has no way to tell."""
        if not self._can_tokenize:
            return None
        answer = await self.tokenize({"messages": messages})
        tokens = answer.get("tokens")
        count = len(tokens) if isinstance(tokens, list) and tokens else answer.get("count")
        if isinstance(count, int) and count > 0:
            return count
        self._can_tokenize = False
        return None

    async def tokenize(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """What `/tokenize` says of the prompt of a chat request that has these fields."""
        body = {"model": self._server.model, **fields}
        if self._server.engine == "llama.cpp":
            # Its /tokenize reads only `content`, and answers anything else with no tokens.
            prompt = (await self._client.optional("/apply-template", body)).get("prompt")
            body = {
                "model": self._server.model,
                "content": prompt or "",
                "add_special": bool(prompt),
            }
        return await self._client.optional("/tokenize", body)

    async def padding(self, prompt: Callable[[int], Messages], tokens: int) -> int:
        """The words that make `prompt` longer by `tokens`."""
        bare = await self.count(prompt(0))
        if bare is None:
            return int(tokens / (await self._calibrate(prompt, tokens))[1])
        return (await self.fit(prompt, bare + tokens))[0]

    async def fit(self, prompt: Callable[[int], Messages], tokens: int) -> tuple[int, int]:
        """The most words of padding with which `prompt` has at most `tokens`, and its length then.

        A prompt that is too long without padding gets none.
        """
        bare = await self.count(prompt(0))
        if bare is None:
            return await self._estimate(prompt, tokens)
        # `words` fits and `too_many` does not. Each guess steps from the last, by the mean word.
        words, length, too_many = 0, bare, tokens
        guess, counted, tokens_per_word = 0, bare, _TOKENS_PER_WORD
        for _ in range(_MAX_SEARCH_STEPS):
            if length >= tokens or too_many - words <= 1:
                break
            guess += math.floor((tokens - counted) / tokens_per_word)
            guess = min(max(guess, words + 1), too_many - 1)
            if (counted := await self.count(prompt(guess)) or 0) == 0:
                return await self._estimate(prompt, tokens)
            tokens_per_word = max((counted - bare) / guess, 1.0)
            if counted <= tokens:
                words, length = guess, counted
            else:
                too_many = guess
        return words, length

    async def _estimate(self, prompt: Callable[[int], Messages], tokens: int) -> tuple[int, int]:
        bare, tokens_per_word = await self._calibrate(prompt, tokens)
        words = max(0, int((tokens - bare) / tokens_per_word))
        return words, bare + int(words * tokens_per_word)

    async def _calibrate(self, prompt: Callable[[int], Messages], tokens: int) -> tuple[int, float]:
        """The tokens of the prompt without padding, and of a word of padding."""
        probe_words = max(1, min(_PROBE_WORDS, tokens // 2))
        bare, padded = await self._usage(prompt(0)), await self._usage(prompt(probe_words))
        if bare and padded and padded > bare:
            tokens_per_word = (padded - bare) / probe_words
            method = "the token counts of two short requests"
        else:
            tokens_per_word = _TOKENS_PER_WORD
            bare = round(tokens_per_word * sum(len(m["content"].split()) for m in prompt(0)))
            method = f"{_TOKENS_PER_WORD} tokens a word"
        self._note(f"The server has no /tokenize, so prompt sizes are estimated from {method}.")
        return bare, tokens_per_word

    async def _usage(self, messages: Messages) -> int | None:
        body = {"model": self._server.model, "messages": messages, "max_tokens": 1}
        try:
            return (await self._client.chat(body)).prompt_tokens
        except FailedRequestError:
            return None
