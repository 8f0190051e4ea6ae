"""What goes into the engine and what comes out. Front ends depend on this file alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, get_args

from leadout.backends.scores import Logprobs
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.config.engine import CacheType
from leadout.engine.repetition import Loop
from leadout.errors import LeadoutError, RequestError
from leadout.sampling.params import SamplingParams
from leadout.speculation.stats import Source, SpeculationStats

# `report` changes nothing. `on` closes a looping reasoning and ends an answer's long exact cycle.
# `stop` ends any looping answer.
GuardMode = Literal["off", "report", "on", "stop"]
GuardCause = Loop | Literal["budget", "answer_reserve", "answer_now", "repeated_call"]
Origin = Source | Literal["target", "guard"]

_FINDINGS: Mapping[GuardCause, str] = {
    "cycle": "the {} was repeating itself word for word",
    "repetition": "the {} was repeating a few sentences",
    "rumination": "the {} kept starting over with little that was new",
    "budget": "the {} reached its budget",
    "answer_reserve": "the {} reached the tokens that are kept for the answer",
    "answer_now": "the {} was asked to give way to the answer",
    "repeated_call": "the same tool call keeps getting the same result",
}
_ACTIONS = {
    "reported": "nothing was changed",
    "closed": "it was closed",
    "stopped": "it was stopped",
    "nudged": "the model was told so",
}


@dataclass(frozen=True, kw_only=True)
class GuardSettings:
    mode: GuardMode = "on"
    # The most tokens of its own that the model may think, whatever the mode. -1 is no limit, and
    # `None` leaves it to the guard.
    thinking_budget: int | None = None

    def __post_init__(self) -> None:
        if self.mode not in get_args(GuardMode):
            modes = ", ".join(get_args(GuardMode))
            raise RequestError(f"loop_guard must be one of {modes}, not {self.mode!r}")
        budget = self.thinking_budget
        if budget is not None and (type(budget) is not int or budget < -1):
            raise RequestError(f"a thinking budget must be 0 or more tokens, or -1, not {budget!r}")


@dataclass(frozen=True)
class GuardEvent:
    cause: GuardCause
    where: Literal["reasoning", "answer", "history"]
    action: Literal["reported", "closed", "stopped", "nudged"]
    # The length of the reply, in tokens, when it happened.
    at_token: int

    def __str__(self) -> str:
        finding = _FINDINGS[self.cause].format(self.where)
        when = "" if self.where == "history" else f" at token {self.at_token:,}"
        return f"Loop guard: {finding}{when}; {_ACTIONS[self.action]}."


class Tag(NamedTuple):
    text: str
    # `None` if the text takes several tokens.
    token: int | None


@dataclass(frozen=True, kw_only=True)
class Reasoning:
    """How a reply's reasoning is marked, and the tokens with which the guard ends it."""

    # Whether the prompt ends inside it. If not, the reply may begin with `start`.
    is_open: bool
    start: Tag
    end: Tag
    hand_over: Sequence[int]
    closing: Sequence[int]


@dataclass(eq=False)
class Status:
    """A request as it runs. Any thread may read it, and each field has one writer."""

    # The engine's thread writes these. Times are on the clock of `time.monotonic`.
    place: Literal["waiting", "restoring", "running"] = "waiting"
    computed_tokens: int = 0
    # These two are `None` until it first runs.
    admitted_at: float | None = None
    cached_tokens: int | None = None
    # The token near which its prompt leaves a cached one that goes on otherwise, if it does.
    parted_at: int | None = None
    # Its front end sets this, to have the reasoning closed after the next token.
    wants_answer: bool = False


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
    # Pieces that the reply may well hold, such as the fixed text of calls. They serve as drafts.
    likely_text: Sequence[Sequence[int]] = ()
    # Without it, the request takes nothing from the prefix cache or from what drafters have learnt,
    # and leaves nothing there.
    reuse_cached_prefix: bool = True
    speculate: bool = True
    # Requests share those only with others that have the same salt.
    cache_salt: bytes = b""
    # It stands for the API key. Owners share the engine equally, and `priority` orders the requests
    # of one owner, the lowest first.
    owner: bytes = b""
    priority: int = 0
    # What log lines call it.
    id: str = field(default="", compare=False)
    status: Status = field(default_factory=Status, compare=False)
    # How many replies its client has asked for at once, and whether it is a later one of them.
    choices: int = 1
    is_extra_choice: bool = False
    # Asked on the engine's thread. While it is true, the request gives up its place and waits.
    is_paused: Callable[[], bool] = field(default_factory=lambda: lambda: False, compare=False)
    guard: GuardSettings = GuardSettings()
    # `None` if the whole reply is an answer. Stop strings apply to the answer alone.
    reasoning: Reasoning | None = None

    @property
    def tag(self) -> str:
        """It begins each log line about the request."""
        return f"[{self.id}] " if self.id else ""


@dataclass(frozen=True)
class Token:
    id: int
    # The text that this token releases. It is empty while a character is incomplete or a stop
    # string may be forming, and for end tokens and skipped special tokens.
    text: str
    origin: Origin
    logprobs: Logprobs | None = None
    event: GuardEvent | None = None
    # The characters of the reply so far that are held back, because a stop string may be forming.
    held: int = 0


@dataclass(frozen=True, kw_only=True)
class Finish:
    reason: Literal["stop", "length"]
    # The request's stop string or stop token that ended it; `None` for the model's end tokens.
    stop_reason: str | int | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    speculation: SpeculationStats
    # From its arrival until it first ran, from then to its first token, and from that to its last.
    queue_seconds: float = field(default=0.0, compare=False)
    prefill_seconds: float = field(default=0.0, compare=False)
    decode_seconds: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class Update:
    """The tokens that one round committed: at least one. The last update has `finish`."""

    tokens: Sequence[Token]
    finish: Finish | None = None
    # The length of the draft that the round verified.
    drafted: int = 0
    # In the first update, if they were asked for: one for each prompt token but the first.
    prompt_logprobs: Sequence[Logprobs] = ()
    # In the first update too, since a request that is cancelled has no `finish`.
    cached_tokens: int = 0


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
    kv_cache_dtype: CacheType
    page_tokens: int
    cache_pages: int
    max_running: int
    # Where the routed experts are that the device has no room for, if there are any.
    slow_tier: Literal["host", "disk"] | None = None
    has_disk_cache: bool = False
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
    # Those of the hits that memory alone would have missed.
    prefix_disk_hit_tokens: int = 0
    # Prompt tokens that were computed again, because their pages had been evicted.
    prefix_evicted_tokens: int = 0
    preemptions: int = 0
    # With a slow tier: routed experts that rounds have read, and those that came from there.
    expert_reads: int = 0
    expert_misses: int = 0
    expert_missed_bytes: int = 0
    # What is wrong with the model drafter, once its acceptance has collapsed.
    drafter_warning: str | None = None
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
