"""What goes into the engine and what comes out. Front ends depend on this file alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from leadout.checkpoints.tokenizer import Tokenizer
from leadout.errors import LeadoutError
from leadout.sampling.params import SamplingParams
from leadout.speculation.stats import Source, SpeculationStats


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Sequence[int]
    # A `max_tokens` past the end of the context is clamped to it.
    params: SamplingParams = field(default_factory=SamplingParams)
    # The grammar applies after this token, which closes the reasoning. Until then the end tokens
    # are banned. `None` applies the grammar from the first token.
    grammar_starts_after: int | None = None
    # Prompt lengths at which later prompts may branch off: the ends of messages.
    branch_points: Sequence[int] = ()
    reuse_cached_prefix: bool = True


@dataclass(frozen=True)
class Logprobs:
    """Log-probabilities of the model's own distribution, before any sampling option."""

    chosen: float
    top: Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Token:
    id: int
    # The text that this token releases. It is empty while a character is incomplete or a stop
    # string may be forming, and for end tokens and skipped special tokens.
    text: str
    origin: Source | Literal["target"]
    logprobs: Logprobs | None = None


@dataclass(frozen=True, kw_only=True)
class Finish:
    reason: Literal["stop", "length"]
    # The request's stop string or stop token that ended it; `None` for the model's end tokens.
    stop_reason: str | int | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    speculation: SpeculationStats


@dataclass(frozen=True)
class Update:
    """The tokens that one round committed: at least one. The last update has `finish`."""

    tokens: Sequence[Token]
    finish: Finish | None = None


# Called on the engine's thread, so it must only hand the value over. An error ends the request.
Listener = Callable[[Update | LeadoutError], None]


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    # Holds the config, tokenizer and chat template files.
    folder: Path
    model_type: str
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    max_model_len: int
    kv_cache_dtype: Literal["bfloat16", "fp8"]
    page_tokens: int
    cache_pages: int
    # The drafters in use, best first, and the longest draft; empty and 0 without speculation.
    drafters: Sequence[Source]
    max_draft_tokens: int
    # Bytes by their use.
    memory_plan: Mapping[str, int] = field(default_factory=dict)


@dataclass(kw_only=True)
class EngineStats:
    """Totals since the start. They include a request's round before its update is delivered."""

    running: int = 0
    waiting: int = 0
    # The share of the cache that running requests hold, from 0 to 1.
    cache_usage: float = 0.0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    speculation: SpeculationStats = field(default_factory=SpeculationStats)


class Engine(Protocol):
    """Every method may be called from any thread."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def alive(self) -> bool:
        """Whether the round loop is still running."""

    def submit(self, request: Request, listener: Listener) -> Callable[[], None]:
        """Queue a request and return the function that cancels it, which is always safe to call.

        Raises `RequestError` or `OverloadedError`. Compiles the grammar, which can take a while.
        """

    def stats(self) -> EngineStats:
        """A copy of the counters."""

    def close(self) -> None:
        """End unfinished requests with an error, and stop the loop."""
