"""The one request type and the one event stream that every protocol translates to and from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from leadout.backends.scores import Logprobs
from leadout.chat.conversation import Conversation
from leadout.chat.infill import Gap
from leadout.chat.parts import Part, joined
from leadout.chat.prompt import Prompt
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.interface import Finish, GuardEvent, GuardMode, Token
from leadout.server.keys import Key
from leadout.speculation.stats import DraftCounts, SpeculationStats


@dataclass(frozen=True)
class Origin:
    id: str
    key: Key
    # On the clock of `time.monotonic`.
    arrived_at: float


@dataclass(frozen=True)
class RawPrompts:
    """Texts or token ids, to be continued as they are."""

    prompts: Sequence[str | Sequence[int]]
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Gaps:
    """Files whose middles are to be filled in."""

    prompts: Sequence[Gap]


@dataclass(frozen=True, kw_only=True)
class GuardWishes:
    """What a request says of loops and thinking. `None` leaves the server's setting."""

    mode: GuardMode | None = None
    nudge: bool | None = None
    # -1 is no limit.
    budget: int | None = None
    # The field that gave the budget.
    budget_field: str = ""


@dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    model: str | None
    input: Conversation | RawPrompts | Gaps
    # The arguments of `SamplingParams` that the request sets.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    n: int = 1
    stream: bool = False
    # Of its API key and its `cache_salt`.
    salt: bytes = b""
    reuse_cached_prefix: bool = True
    speculate: bool = True
    # `None` leaves the server's setting.
    restore_reasoning: bool | None = None
    # A hint for templates that take one; for the others it stands for a thinking budget.
    reasoning_effort: str | None = None
    guard: GuardWishes = GuardWishes()
    # Fields that were accepted and change nothing.
    without_effect: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class PreparedRequest:
    """A request, ready to run. Choice `i` continues prompt `i // n`."""

    model: str
    tokenizer: Tokenizer
    prompts: Sequence[Prompt]
    n: int
    without_effect: Sequence[str]
    max_model_len: int
    max_draft_tokens: int
    force_include_usage: bool
    # Earlier assistant turns whose reasoning the server has put back.
    turns_restored: int = 0

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.request.prompt) for prompt in self.prompts)

    def prompt_of(self, choice: int) -> Sequence[int]:
        return self.prompts[choice // self.n].request.prompt


@dataclass(frozen=True)
class Ending:
    reason: Literal["stop", "length", "tool_calls"]
    finish: Finish
    events: Sequence[GuardEvent] = ()


@dataclass(frozen=True)
class Round:
    drafted: int
    # Each token that it committed, with the parts of the reply that the token released.
    tokens: Sequence[tuple[Token, Sequence[Part]]]


@dataclass(slots=True)
class ChoiceStep:
    """What one choice gained. The tokens include those whose text is markup or is held back."""

    choice: int
    parts: list[Part]
    tokens: Sequence[Token]
    rounds: Sequence[Round]
    ending: Ending | None = None
    # In a choice's first step, as in `Update`.
    prompt_logprobs: Sequence[Logprobs] = ()


@dataclass
class Usage:
    """Totals over the choices so far. A prompt counts once, however many of them share it."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    # Of the choices that have ended. A choice's first token belongs to its prefill.
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decoded_tokens: int = 0
    speculation: SpeculationStats = field(default_factory=SpeculationStats)

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def add(self, finish: Finish) -> None:
        """Choices run side by side, so the times are those of the slowest."""
        self.prefill_seconds = max(self.prefill_seconds, finish.prefill_seconds)
        self.decode_seconds = max(self.decode_seconds, finish.decode_seconds)
        self.decoded_tokens += finish.completion_tokens - 1
        for key, counts in finish.speculation.counts.items():
            self.speculation.counts.setdefault(key, DraftCounts()).outcomes.update(counts.outcomes)

    def timings(self) -> dict[str, float]:
        """As llama.cpp's replies have them."""
        prefilled, drafts = self.prompt_tokens - self.cached_tokens, self.speculation.total()
        figures: dict[str, float] = {"cache_n": self.cached_tokens}
        for name, count, timed, seconds in (
            ("prompt", prefilled, prefilled, self.prefill_seconds),
            ("predicted", self.completion_tokens, self.decoded_tokens, self.decode_seconds),
        ):
            figures |= {
                f"{name}_n": count,
                f"{name}_ms": 1000 * seconds,
                f"{name}_per_token_ms": 1000 * seconds / timed if timed else 0.0,
                f"{name}_per_second": timed / seconds if seconds else 0.0,
            }
        if drafts.drafted:
            figures |= {"draft_n": drafts.drafted, "draft_n_accepted": drafts.accepted}
        return figures


def whole_choices(steps: Iterable[ChoiceStep]) -> list[ChoiceStep]:
    """One step for each choice, in order, holding all that it produced."""
    runs: dict[int, list[ChoiceStep]] = {}
    for step in steps:
        runs.setdefault(step.choice, []).append(step)
    return [
        ChoiceStep(
            choice,
            joined(part for step in run for part in step.parts),
            [token for step in run for token in step.tokens],
            [each for step in run for each in step.rounds],
            run[-1].ending,
            run[0].prompt_logprobs,
        )
        for choice, run in sorted(runs.items())
    ]
