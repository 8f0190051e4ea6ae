"""What a request asks of the sampler."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from leadout.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_LOGPROBS = 20

# The options that a checkpoint's generation config may set, with the values that switch them off.
NEUTRAL: Mapping[str, float] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
# llama.cpp's names, which a generation config may set too.
WINDOWED = ("repeat_penalty", "repeat_last_n")
# Each name has its own engine's meaning, so it takes the place of a default under the other's.
_REPLACES = {"repetition_penalty": WINDOWED, "repeat_penalty": ("repetition_penalty",)}
_RANDOM_SEED = -1

_RANGES: Mapping[str, tuple[float, float]] = {
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "temperature": (0, 1e6),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "repeat_penalty": (1e-6, 1e6),
    "repeat_last_n": (-1, 2**31 - 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "seed": (-(2**63), 2**64 - 1),
}
_INTEGERS = frozenset(
    {"max_tokens", "min_tokens", "top_k", "repeat_last_n", "logprobs", "prompt_logprobs", "seed"}
)
_NEVER_NONE = frozenset({"min_tokens", "presence_penalty", "frequency_penalty"})


@dataclass(frozen=True)
class Grammar:
    """A language that the output must belong to. `lark` is llguidance's dialect of Lark."""

    kind: Literal["json_schema", "regex", "lark"]
    source: str


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Sampling and stopping options, with vLLM's names and meanings.

    `None` in `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p` or `repetition_penalty` stands
    for the checkpoint's default. Invalid values raise `RequestError`.
    """

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    # llama.cpp's penalty, which sees the last 64 tokens. It yields to a `repetition_penalty` that
    # is not 1.
    repeat_penalty: float | None = None
    # As in llama.cpp, every penalty then sees so many tokens of prompt and output. -1 is all.
    repeat_last_n: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # -1 becomes `None`, which is random.
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    # A request that scores its prompt computes all of it, whatever the cache holds.
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    # The reply, to be computed as if the model had picked it. It is for benchmarks and scoring.
    trace_decode_token_ids: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for name in _RANGES:
            if (value := getattr(self, name)) is not None or name in _NEVER_NONE:
                _check_number(name, value)
        if self.seed == _RANDOM_SEED:
            object.__setattr__(self, "seed", None)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})"
            )
        if self.trace_decode_token_ids is not None:
            if not self.trace_decode_token_ids:
                raise RequestError("trace_decode_token_ids is empty; give a token or leave it out")
            if self.min_tokens:
                raise RequestError("trace_decode_token_ids sets the length; leave min_tokens out")
        if isinstance(self.stop, str):
            raise RequestError("stop must be a sequence of strings, not one string")
        if len(self.stop) > MAX_STOP_STRINGS:
            raise RequestError(f"stop holds more than {MAX_STOP_STRINGS} strings")
        if len(self.stop_token_ids) > MAX_STOP_TOKENS:
            raise RequestError(f"stop_token_ids holds more than {MAX_STOP_TOKENS:,} ids")
        if not all(
            isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop
        ):
            raise RequestError(f"each stop string needs 1 to {MAX_STOP_LENGTH} characters")
        if not all(
            isinstance(bias, int | float) and abs(bias) <= 100 for bias in self.logit_bias.values()
        ):
            raise RequestError("logit_bias values must be from -100 to 100")

    @property
    def uses_repeat_penalty(self) -> bool:
        return self.repeat_penalty is not None and self.repetition_penalty in (None, 1)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "SamplingParams":
        """Fill the options left at `None` from a generation config."""
        names = *NEUTRAL, *WINDOWED
        unset = inherited(
            {name: defaults[name] for name in names if defaults.get(name) is not None},
            [name for name in names if getattr(self, name) is not None],
        )
        if self.max_tokens is None and (limit := defaults.get("max_new_tokens")) is not None:
            _check_number("max_tokens", limit)
            unset["max_tokens"] = max(limit, self.min_tokens)
        return replace(self, **unset)


def inherited(defaults: Mapping[str, Any], stated: Collection[str]) -> dict[str, Any]:
    """The defaults that still hold where the options of these names are set."""
    replaced = {*stated, *(other for name in stated for other in _REPLACES.get(name, ()))}
    return {name: value for name, value in defaults.items() if name not in replaced}


def _check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise RequestError(f"{name} must be a number, not {value!r}")
    if name in _INTEGERS and not isinstance(value, int):
        raise RequestError(f"{name} must be a whole number, not {value!r}")
    low, high = _RANGES[name]
    if name == "top_p" and value == 0:
        raise RequestError(f"{name} must be above 0")
    if not low <= value <= high:
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} must be {allowed}, not {value}")
