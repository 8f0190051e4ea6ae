"""Whether one reply answered, and if not, how it failed."""

import re
from typing import NamedTuple

from leadout.tools.bench.cases import Case
from leadout.tools.bench.results import Fault
from leadout.tools.bench.text import ends_in_cycle

_OPEN, _CLOSE = "<think>", "</think>"
_END_TAGS = (
    "</assistant>",
    "\u3008|EOS|\u3009",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<end_of_turn>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)


class Verdict(NamedTuple):
    answered: bool
    correct: bool | None
    exhausted: bool
    faults: list[Fault]
    first_found_at: int | None


def judge(case: Case, reasoning: str, content: str, finish_reason: str | None) -> Verdict:
    # A tag that the question quotes may well stand in a sound answer.
    question = "".join(message["content"] for message in case.messages)
    end_tags = [tag for tag in _END_TAGS if tag not in question]
    think_tags = [] if _OPEN in question or _CLOSE in question else [_OPEN, _CLOSE]
    end = re.compile("|".join(map(re.escape, end_tags)) or "(?!)")

    answer = end.split(content)[0]
    if think_tags:  # without a reasoning parser, the reasoning is in the content
        answer = answer.rpartition(_CLOSE)[2].partition(_OPEN)[0]
    exhausted = finish_reason == "length"
    answered = finish_reason == "stop" and bool(answer.strip())
    correct = case.expected and answered and bool(case.expected.search(answer))
    trace = reasoning + content
    ended = end.search(trace)

    found: dict[Fault, object] = {
        "never_converged": exhausted and not answer.strip(),
        "answer_never_ended": exhausted and answer.strip(),
        "verbatim_cycle": not answered and ends_in_cycle(trace),
        "leaked_tag": ended or any(tag in content for tag in think_tags),
        "text_past_end": ended and end.sub("", trace[ended.end() :]).strip(),
        "no_answer": not answered and not exhausted,
        "wrong_answer": answered and correct is False,
    }
    first = case.expected and case.expected.search(trace)
    return Verdict(
        answered,
        correct,
        exhausted,
        [fault for fault, present in found.items() if present],
        first.start() if first else None,
    )
