"""The result files. A figure that is not known is None, and a note says why."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from leadout.bench.reply import GuardEvent

FORMAT = "leadout-bench"
VERSION = 1

# The bounds keep a damaged file from overflowing a plot.
Count = Annotated[int, Field(ge=0, le=2**53)]
Figure = Annotated[float, Field(ge=0, le=2**53)]
Share = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Server(Record):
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
    server: Server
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
    guard_events: list[GuardEvent] = Field(default_factory=list)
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
