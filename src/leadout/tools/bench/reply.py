"""A streamed chat completion: its text, its counts and when its tokens came."""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, NonNegativeInt


class _Delta(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(BaseModel):
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    cached_tokens: NonNegativeInt | None = None


class TokenCounts(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens_details: _PromptDetails | None = None


class ReportedLoop(BaseModel):
    """What Leadout's loop guard noticed or did."""

    cause: str
    action: str
    where: str | None = None
    at_token: int | None = None


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: TokenCounts | None = None
    timings: dict[str, Any] | None = None
    metrics: dict[str, Any] | None = None
    loop_guard: list[ReportedLoop] | None = None


@dataclass
class TimedReply:
    """Times are seconds since the request was sent."""

    first_token_at: float | None = None
    last_token_at: float | None = None
    ended_at: float = 0.0
    finish_reason: str | None = None
    usage: TokenCounts = field(default_factory=TokenCounts)
    # llama.cpp's `timings`, and `metrics.speculative_decoding` of vLLM and Leadout.
    timings: dict[str, Any] | None = None
    speculation: Any = None
    guard_events: list[ReportedLoop] = field(default_factory=list)
    # The request's fields that Leadout says have no effect.
    without_effect: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    # Those up to the first chunk with text, where the server sends ids.
    first_chunk_tokens: int = 1
    _reasoning: list[str] = field(default_factory=list)
    _content: list[str] = field(default_factory=list)
    # None once text has come without its ids.
    _streamed_tokens: int | None = 0

    def add(self, event: object, now: float) -> None:
        """Raises `ValueError` for anything but a chunk."""
        chunk = _Chunk.model_validate(event)
        self.usage = chunk.usage or self.usage
        self.timings = chunk.timings or self.timings
        self.speculation = (chunk.metrics or {}).get("speculative_decoding") or self.speculation
        self.guard_events += chunk.loop_guard or []
        for choice in (chunk.choices or [])[:1]:
            self._add_choice(choice, now)

    def _add_choice(self, choice: _Choice, now: float) -> None:
        delta = choice.delta or _Delta()
        # Leadout sends the reasoning under both names.
        reasoning = delta.reasoning or delta.reasoning_content
        self._reasoning.append(reasoning or "")
        self._content.append(delta.content or "")
        self.finish_reason = choice.finish_reason or self.finish_reason
        has_text = bool(reasoning or delta.content or delta.tool_calls)
        self.token_ids += choice.token_ids or []
        if has_text and self.first_token_at is None:
            self.first_token_at, self.first_chunk_tokens = now, len(self.token_ids) or 1
        # Tokens without text are in the count, so they must be in the time too.
        if has_text or choice.token_ids:
            self.last_token_at = now
        if choice.token_ids and self._streamed_tokens is not None:
            self._streamed_tokens += len(choice.token_ids)
        elif has_text:
            self._streamed_tokens = None

    @property
    def reasoning(self) -> str:
        return _joined(self._reasoning)

    @property
    def content(self) -> str:
        return _joined(self._content)

    @property
    def prompt_tokens(self) -> int | None:
        return self.usage.prompt_tokens or None

    @property
    def completion_tokens(self) -> int | None:
        """Chunks are never counted: under speculation one holds several tokens."""
        return self.usage.completion_tokens or self._timing("predicted_n") or self._streamed_tokens

    @property
    def cached_tokens(self) -> int | None:
        details = self.usage.prompt_tokens_details
        return details.cached_tokens if details else self._timing("cache_n")

    @property
    def first_token_ms(self) -> float | None:
        return None if self.first_token_at is None else 1000 * self.first_token_at

    @property
    def stream_rate(self) -> float | None:
        return self._decode_rate(self.last_token_at)

    @property
    def effective_rate(self) -> float | None:
        return self._decode_rate(self.ended_at)

    @property
    def why_no_rate(self) -> str | None:
        if self.first_token_at is None:
            return "the reply had no text"
        if self.completion_tokens is None:
            return "the server sent no token counts, and a chunk is not a token"
        if self.completion_tokens < 2:
            return "the reply had only one token"
        if self.last_token_at == self.first_token_at:
            return "the whole reply arrived at once, as through a proxy that buffers"
        return None

    def _decode_rate(self, until: float | None) -> float | None:
        if self.why_no_rate:
            return None
        assert self.completion_tokens and until is not None and self.first_token_at is not None
        return (self.completion_tokens - 1) / (until - self.first_token_at)

    def _timing(self, name: str) -> int | None:
        count = (self.timings or {}).get(name)
        return count if isinstance(count, int) and count >= 0 else None


def decode(data: bytes) -> Any:
    """Raises `ValueError` for anything but JSON. NaN and the infinities become `None`."""
    try:
        return json.loads(data, parse_constant=lambda _: None)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _joined(pieces: list[str]) -> str:
    """JSON escapes can split a surrogate pair over two chunks, or leave half of one."""
    return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
