"""The loop benchmark: does the model answer, or think until its budget ends?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from leadout.errors import OptionError
from leadout.tools.bench.cases import Case
from leadout.tools.bench.client import FailedRequestError
from leadout.tools.bench.figures import median, wilson
from leadout.tools.bench.judging import judge
from leadout.tools.bench.results import LoopRow, LoopSample, LoopsResult, Proportion
from leadout.tools.bench.session import Session, for_each
from leadout.tools.bench.text import printable

# One request in this many may fail to answer, or answer wrongly.
_REQUESTS_PER_MISS = 20
_PENALTY = 1.15
# Kept free for what the template's thinking switch may add to a prompt.
_SPARE_TOKENS = 16


@dataclass(frozen=True)
class LoopOptions:
    requests: int
    max_tokens: int
    settings: Sequence[str]
    seed: int
    concurrency: int


async def measure(
    session: Session[LoopsResult], options: LoopOptions, cases: Sequence[Case]
) -> None:
    result = session.result
    settings = list(options.settings)
    if "guard-off" in settings and result.server.engine != "leadout":
        if result.server.engine and len(settings) > 1:
            settings.remove("guard-off")
            session.note(f"guard-off was skipped: {result.server.engine} has no loop guard.")
        else:
            session.note("guard-off changes nothing unless the server is Leadout.")
    budgets = {case.name: await _budget(session, case, options.max_tokens) for case in cases}
    groups = [(case, setting) for setting in settings for case in cases]
    session.progress.expect(len(groups) * options.requests)

    async def ask(job: tuple[Case, str, int]) -> None:
        case, setting, seed = job
        sample = await _sample(session, case, setting, seed, budgets[case.name])
        result.samples.append(sample)
        result.rows = [_row(*group, options.requests, result.samples) for group in groups]
        verdicts = {row.passed for row in result.rows if row.setting == settings[0]}
        result.passed = False if False in verdicts else None if None in verdicts else True
        session.record(sample, f"{case.name}, {setting}, seed {seed}", _outcome(sample))

    # Each setting gets the same seeds, so that its replies can be read beside the others'.
    seeds = range(options.seed, options.seed + options.requests)
    jobs = ((case, setting, seed) for case, setting in groups for seed in seeds)
    await for_each(jobs, ask, options.concurrency)
    order = {(case.name, setting): index for index, (case, setting) in enumerate(groups)}
    result.samples.sort(key=lambda sample: (order[sample.case, sample.setting], sample.seed))
    replies = [sample for sample in result.samples if not sample.error]
    if replies and not any(sample.reasoning for sample in replies):
        session.note(
            "No reply had a reasoning field: the model does not think, or the server has no "
            "reasoning parser."
        )
    if "greedy" in settings:
        session.note("Greedy requests repeat one another, so they have no intervals.")


async def _budget(session: Session[LoopsResult], case: Case, max_tokens: int) -> int:
    context = session.result.server.context_tokens
    prompt_tokens = await session.sizer.count(case.messages)
    if context is None:
        return max_tokens
    # Without /tokenize, a token for every two characters is on the safe side.
    prompt_tokens = prompt_tokens or sum(len(m["content"]) for m in case.messages) // 2
    room = context - prompt_tokens - _SPARE_TOKENS
    if room < 1:
        raise OptionError(
            f"the case {printable(case.name)} does not fit the server's context of {context:,} "
            "tokens; start the server with a longer one"
        )
    if room < max_tokens:
        session.note(
            f"{case.name} ran with a budget of {room:,} tokens, not {max_tokens:,}, because the "
            f"server's context is {context:,}."
        )
    return min(room, max_tokens)


def _fields(setting: str, engine: str | None) -> dict[str, Any]:
    # llama-server has its own name for the penalty, and ignores the other in silence.
    penalties = ["repeat_penalty"] if engine in ("llama.cpp", None) else []
    penalties += ["repetition_penalty"] if engine != "llama.cpp" else []
    changes: dict[str, dict[str, Any]] = {
        "default": {},
        "greedy": {"temperature": 0},
        "penalty": dict.fromkeys(penalties, _PENALTY),
        "guard-off": {"loop_guard": "off"},
    }
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    return {"temperature": 0.7, "top_p": 0.95, **thinking, **changes[setting]}


async def _sample(
    session: Session[LoopsResult], case: Case, setting: str, seed: int, budget: int
) -> LoopSample:
    fields = _fields(setting, session.result.server.engine)
    try:
        reply = await session.ask(case.messages, max_tokens=budget, seed=seed, **fields)
    except FailedRequestError as error:
        return LoopSample(case=case.name, setting=setting, seed=seed, error=str(error))
    return LoopSample(
        case=case.name,
        setting=setting,
        seed=seed,
        prompt_tokens=reply.prompt_tokens,
        completion_tokens=reply.completion_tokens,
        finish_reason=reply.finish_reason,
        guard_events=reply.guard_events,
        reasoning=reply.reasoning,
        content=reply.content,
        **judge(case, reply.reasoning, reply.content, reply.finish_reason)._asdict(),
    )


def _row(case: Case, setting: str, requests: int, samples: Sequence[LoopSample]) -> LoopRow:
    """A request that failed says nothing of the model, so it counts neither way."""
    replies = [s for s in samples if (s.case, s.setting, s.error) == (case.name, setting, None)]

    def proportion(count: int) -> Proportion:
        independent = replies and setting != "greedy"
        interval = wilson(count, len(replies)) if independent else None
        return Proportion(count=count, of=len(replies), interval=interval)

    answered = proportion(sum(bool(s.answered) for s in replies))
    correct = proportion(sum(bool(s.correct) for s in replies)) if case.expected else None
    exhausted = proportion(sum(bool(s.exhausted) for s in replies))
    misses = len(replies) - (correct or answered).count
    failed = exhausted.count > 0 or misses > requests // _REQUESTS_PER_MISS
    return LoopRow(
        case=case.name,
        setting=setting,
        requests=requests,
        passed=False if failed else (len(replies) == requests or None),
        answered=answered,
        correct=correct,
        exhausted=exhausted,
        faults=Counter(fault for s in replies for fault in s.faults),
        guard_interventions=sum(map(_guard_acted, replies)),
        median_first_found_at=median(s.first_found_at for s in replies),
        median_reasoning_characters=median(len(s.reasoning) for s in replies),
        median_completion_tokens=median(s.completion_tokens for s in replies),
    )


def _guard_acted(sample: LoopSample) -> bool:
    return any(event.action != "reported" for event in sample.guard_events)


def _outcome(sample: LoopSample) -> str:
    words = [fault.replace("_", " ") for fault in sample.faults] or ["answered"]
    words += ["the guard stepped in"] if _guard_acted(sample) else []
    words += [f"{sample.completion_tokens:,} tokens"] if sample.completion_tokens else []
    return ", ".join(words)
