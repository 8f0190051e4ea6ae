"""Measuring a drafter's acceptance. Nothing else shows one that was trained for other weights."""

import argparse
import inspect
import itertools
import json.decoder
import logging
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from leadout.chat.template import ChatTemplate
from leadout.engine.blocking import updates
from leadout.engine.interface import Engine, Request
from leadout.sampling.params import SamplingParams
from leadout.speculation.health import STRENGTHEN
from leadout.tools.doctor.findings import Chart

log = logging.getLogger(__name__)

_SHORTEST, _SECOND, _GROWTH = 256, 2048, 4
# Even if every draft holds, there are 32 rounds to judge by.
DEPTH, REPLY_TOKENS = 3, 128
DEFAULT_LENGTH = 8192 + REPLY_TOKENS
# A sound drafter has the first token right about half the time even on filler.
_BROKEN = 0.15
# Of the rate at the shortest context. A lost window has been seen to leave a twentieth.
_COLLAPSED = 1 / 3
_TASK = "\n\nWrite a Python function that merges two sorted lists, with a docstring and tests."
_PLACE = "\0"


class Measurement(NamedTuple):
    context_tokens: int
    rounds: int
    # The share of drafts that began with the right token, and of all drafted tokens that held.
    first_token_acceptance: float
    acceptance: float


def measure(engine: Engine) -> list[Measurement]:
    """The engine must draft with its model alone, at a fixed depth. All prompts end alike."""
    info, measurements = engine.info, []

    def encode(text: str) -> list[int]:
        return info.tokenizer.encode(text, add_special_tokens=False)

    template, text = ChatTemplate.load(info.folder), _PLACE + _TASK
    if template.source:
        text = template.render([{"role": "user", "content": text}])
    opening, _, closing = text.partition(_PLACE)
    before, after, filler = encode(opening), encode(closing), encode(_filler())
    reply_tokens = min(REPLY_TOKENS, info.max_model_len // 2)
    for length in _lengths(info.max_model_len - reply_tokens):
        log.info("Probing at a context of %d tokens", length)
        middle = itertools.islice(itertools.cycle(filler), max(length - len(before + after), 0))
        params = SamplingParams(temperature=0, max_tokens=reply_tokens, ignore_eos=True)
        prompt = [*before, *middle, *after][-length:]
        *_, last = updates(engine, Request(prompt=prompt, params=params))
        assert last.finish
        counts = last.finish.speculation.total()
        if counts.rounds:
            first, overall = counts.accepted_at(0) / counts.rounds, counts.accepted / counts.drafted
            measurements.append(Measurement(length, counts.rounds, first, overall))
    return measurements


def judge(
    measurements: Sequence[Measurement], chart: Chart, *, fingerprint_matches: bool = False
) -> None:
    if not measurements:
        chart.notes.append("The context was too short for the probe to draft anything.")
        return
    short, *longer = measurements
    seen = f"{short.first_token_acceptance:.0%} of its drafts began with the right token"
    if max(each.first_token_acceptance for each in measurements) < _BROKEN:
        cause = "it was most likely trained for other weights"
        remedy = "use the drafter and the revision that go with this model"
        if fingerprint_matches:
            cause = "it is most likely too weak, since its fingerprint matches this model"
            remedy = STRENGTHEN
        problem = f"{seen} at {short.context_tokens:,} tokens of context, so {cause}"
        chart.fault("acceptance", problem, remedy)
        return
    for long in longer:
        if long.first_token_acceptance < _COLLAPSED * short.first_token_acceptance:
            chart.fault(
                "acceptance_decay",
                f"{seen} at {short.context_tokens:,} tokens of context, but "
                f"{long.first_token_acceptance:.0%} at {long.context_tokens:,}",
                "check its sliding window and rotary settings against its original config",
            )
            return


def _lengths(longest: int) -> Iterator[int]:
    """The first lies within Laguna's window, where a wrong window cannot show."""
    length = _SHORTEST
    while length < longest:
        yield length
        length = max(length * _GROWTH, _SECOND)
    yield longest


def _filler() -> str:
    """Real code, of the kind that agents send, which every installation of Python has."""
    return "\n".join(inspect.getsource(module) for module in (textwrap, json.decoder, argparse))
