"""The result files. A figure that is not known is None, and a note says why."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from leadout.tools.bench.reply import ReportedLoop

FORMAT = "leadout-bench"
# A member that has a default can be added without a new version.
VERSION = 1
MAX_DRAFTERS = 8

# The bounds keep a damaged file from overflowing a plot.
Count = Annotated[int, Field(ge=0, le=2**53)]
Figure = Annotated[float, Field(ge=0, le=2**53)]
Share = Annotated[float, Field(ge=0, le=1)]


def problem(error: ValidationError) -> str:
    """The first fault and its place, without the value, which may be long or secret."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}"


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class ServerInfo(Record):
    url: str
    engine: str | None = None
    engine_version: str | None = None
    model: str
    # The Hub id or path behind the served name.
    checkpoint: str | None = None
    revision: str | None = None
    quantization: str | None = None
    context_tokens: Count | None = None


class Result(Record):
    format: str = FORMAT
    version: int = VERSION
    kind: str
    created: str
    label: str | None = None
    server: ServerInfo
    # What was asked for, and the fields that the user added to each request.
    options: dict[str, Any] = Field(default_factory=dict)
    extra_body: dict[str, Any] = Field(default_factory=dict)
    # False until the last sample is in.
    complete: bool = False
    stopped_because: str | None = None
    failed_requests: Count = 0
    notes: list[str] = Field(default_factory=list)


class Sample(Record):
    # Why the request failed. It then has no figures.
    error: str | None = None
    notes: list[str] = Field(default_factory=list)
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    finish_reason: str | None = None


Fault = Literal[
    "never_converged",
    "answer_never_ended",
    "verbatim_cycle",
    "leaked_tag",
    "text_past_end",
    "no_answer",
    "wrong_answer",
]


class LoopSample(Sample):
    case: str
    setting: str
    seed: int
    answered: bool | None = None
    # None where the case does not say what a right answer is.
    correct: bool | None = None
    exhausted: bool | None = None
    faults: list[Fault] = Field(default_factory=list)
    # Characters into the reasoning, and then the content, at which the right answer first stands.
    first_found_at: Count | None = None
    guard_events: list[ReportedLoop] = Field(default_factory=list)
    reasoning: str = ""
    content: str = ""


class Proportion(Record):
    count: Count
    of: Count
    # Wilson's 95% interval. None for requests that are not independent.
    interval: tuple[Share, Share] | None = None


class LoopRow(Record):
    case: str
    setting: str
    requests: Count
    # None while the requests that are missing could decide it.
    passed: bool | None
    answered: Proportion
    correct: Proportion | None
    exhausted: Proportion
    faults: dict[Fault, Count]
    guard_interventions: Count
    median_first_found_at: Figure | None
    median_reasoning_characters: Figure | None
    median_completion_tokens: Figure | None


class LoopsResult(Result):
    kind: Literal["loops"] = "loops"
    # The verdict on the first setting, over all cases.
    passed: bool | None = None
    rows: list[LoopRow] = Field(default_factory=list)
    samples: list[LoopSample] = Field(default_factory=list)


class DrafterCounts(Record):
    drafted: Count
    accepted: Count


class Drafts(Record):
    """What speculation did during a request."""

    counts_from: Literal["request", "timings", "metrics"] | None = None
    drafted: Count | None = None
    # Without the token that the target adds in each round.
    accepted: Count | None = None
    rounds: Count | None = None
    # The rounds that drafted, and that accepted, each position of a draft.
    drafted_per_position: list[Count] | None = None
    accepted_per_position: list[Count] | None = None
    by_drafter: dict[str, DrafterCounts] | None = None
    # Whether the server generated for others meanwhile. None if it does not say.
    disturbed: bool | None = None

    @property
    def is_sound(self) -> bool:
        return self.drafted is not None and not (self.disturbed and self.counts_from == "metrics")


class SpecRow(Drafts, Sample):
    prompt: str
    depth: Count
    first_token_ms: Figure | None = None
    effective_tokens_per_second: Figure | None = None
    stream_tokens_per_second: Figure | None = None
    acceptance: Share | None = None
    waste: Share | None = None
    accepted_length_with_bonus: Figure | None = None
    accepted_length_without_bonus: Figure | None = None
    window: Figure | None = None
    # The share of the reply's tokens that came from each drafter.
    drafter_shares: dict[str, Share] | None = Field(default=None, max_length=MAX_DRAFTERS)
    # The effective rate of requests that were shown to have drafted nothing.
    plain_tokens_per_second: Figure | None = None
    speed_up: Figure | None = None
    # What the accepted drafts would give if drafting and verifying them took no time.
    speed_up_ceiling: Figure | None = None
    # How much the fastest request beat the slowest by, on the side where that is more.
    spread: Figure | None = None
    # The rates, pair by pair, of which the effective and the plain one are the medians.
    effective_samples: list[Figure] = Field(default_factory=list)
    plain_samples: list[Figure] = Field(default_factory=list)


class SpecResult(Result):
    kind: Literal["spec"] = "spec"
    findings: list[str] = Field(default_factory=list)
    rows: list[SpecRow] = Field(default_factory=list)


class SpeedSample(Sample):
    prompt: str
    concurrency: Count
    cached_tokens: Count | None = None
    first_token_ms: Figure | None = None
    decode_tokens_per_second: Figure | None = None
    prefill_tokens_per_second: Figure | None = None
    total_tokens_per_second: Figure | None = None
    drafts: Drafts = Field(default_factory=Drafts)
    # Of the user's turn, which holds no nonce; and of the reasoning followed by the content.
    prompt_sha256: str
    output_sha256: str | None = None


class Spread(Record):
    median: Figure
    mean: Figure
    min: Figure
    max: Figure
    samples: Count


class SpeedRow(Record):
    concurrency: Count
    requests: Count
    first_token_ms: Spread | None
    decode_tokens_per_second: Spread | None
    prefill_tokens_per_second: Spread | None
    total_tokens_per_second: Spread | None
    # All generated tokens over the time from the first request to the end of the last.
    throughput_tokens_per_second: Figure | None = None


class TurnSample(Sample):
    conversation: str
    # Of its content, by which runs are matched.
    conversation_digest: str
    turn: Count
    # Whether the reply's tokens were seen to be the recorded ones.
    traced: bool = False
    cached_tokens: Count | None = None
    turn_ms: Figure | None = None
    first_token_ms: Figure | None = None
    # The tokens that came after the first chunk with text.
    decoded_tokens: Count | None = None
    # The decoding steps after the first token.
    steps: Count | None = None
    drafts: Drafts = Field(default_factory=Drafts)
    # The request that then put the recorded reply in the cache. It is no part of `turn_ms`.
    catch_up_ms: Figure | None = None


class AgentRow(Record):
    # None for all of them together.
    conversation: str | None
    turns: Count
    traced_turns: Count
    prompt_tokens: int | None
    completion_tokens: int | None
    total_seconds: float
    median_turn_ms: float | None
    slowest_turn_ms: float | None
    median_first_token_ms: float | None
    cached_share: float | None
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None
    tokens_per_step: float | None
    catch_up_seconds: float


class AgentResult(Result):
    kind: Literal["agent"] = "agent"
    # Those of "reasoning" and "calls" that did not go in fields of their own.
    sent_as_text: list[str] = Field(default_factory=list)
    wall_seconds: Figure | None = None
    rows: list[AgentRow] = Field(default_factory=list)
    samples: list[TurnSample] = Field(default_factory=list)


class Hardware(Record):
    """The leaderboard's description, which spells these names in camel case."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)

    hw_class: str | None = None
    chip_vendor: str | None = None
    chip_family: str | None = None
    chip_variant: str | None = None
    unified_memory_gb: Figure | None = None
    gpu_name: str | None = None
    gpu_count: Count | None = None
    vram_gb: Figure | None = None
    cpu: str | None = None
    ram_gb: Figure | None = None
    os: str | None = None


class SpeedResult(Result):
    kind: Literal["speed"] = "speed"
    # These three are known only of a server on this machine, or from --submission.
    hardware: Hardware | None = None
    command: str | None = None
    lowest_available_bytes: Count | None = None
    submission_file: str | None = None
    # Its required members that are null.
    submission_needs: list[str] = Field(default_factory=list)
    rows: list[SpeedRow] = Field(default_factory=list)
    samples: list[SpeedSample] = Field(default_factory=list)
