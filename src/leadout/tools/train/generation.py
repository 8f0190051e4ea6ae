"""The first part of a run: replies to the prompts, until the time or the disk is used up."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from leadout.errors import LeadoutError
from leadout.sampling.params import SamplingParams
from leadout.tools.train.recording import RunningRequests
from leadout.tools.train.workspace import Workspace

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 24
_REPORT_SECONDS = 30
# Replies that end with their first token teach nothing. So many in a row will not get better.
_MOST_EMPTY_REPLIES = 256


@dataclass(frozen=True)
class PromptSchedule:
    """Requests by number. The held-out prompts come first, once; the others go round."""

    # Where each prompt stands in its file.
    lines: Sequence[int]
    prompts: Sequence[Sequence[int]]
    max_tokens: int

    @property
    def held_out(self) -> int:
        return min(max(len(self.prompts) // 10, 1), _MOST_HELD_OUT)

    def request(self, number: int) -> tuple[Sequence[int], SamplingParams]:
        """A prompt's first reply is greedy. Later ones are sampled, so that they differ."""
        if number < len(self.prompts):
            return self.prompts[number], SamplingParams(temperature=0, max_tokens=self.max_tokens)
        index = self.held_out + (number - self.held_out) % (len(self.prompts) - self.held_out)
        params = SamplingParams(
            temperature=0.7, top_p=0.95, seed=number, max_tokens=self.max_tokens
        )
        return self.prompts[index], params


def generate(
    requests: RunningRequests,
    schedule: PromptSchedule,
    workspace: Workspace,
    *,
    at_once: int,
    clock: Callable[[], float],
    until: float,
    spare_bytes: int,
) -> None:
    """It outlasts `until` as far as it must, for the held-out replies and one to train on."""
    written = set(workspace.reply_numbers())
    numbers = (number for number in itertools.count() if number not in written)
    owed = set(range(schedule.held_out)) - written
    useful = any(number >= schedule.held_out for number in written)
    tokens, empty, reported, full = 0, 0, clock(), False
    while True:
        now = clock()
        if not full and (full := workspace.free_bytes < spare_bytes):
            log.warning("The disk is nearly full, so the drafter trains on fewer replies.")
        if (now >= until or full) and useful and not owed:
            requests.hurry()
            if not requests.running:
                break
        else:
            while requests.running < at_once:
                number = next(numbers)
                requests.start(number, *schedule.request(number))
        for number, reply in requests.finished(1.0):
            owed.discard(number)
            empty = 0 if reply.anchors else empty + 1
            if reply.anchors:
                workspace.write_reply(number, reply)
                tokens += len(reply.anchors)
                useful |= number >= schedule.held_out
        if empty > _MOST_EMPTY_REPLIES:
            raise LeadoutError("the model ends every reply at once; check the prompts' format")
        if now - reported >= _REPORT_SECONDS:
            workspace.write_generation_seconds(reported := now)
            log.info("Writing replies: %s tokens, %.0f s to go", f"{tokens:,}", max(until - now, 0))
    workspace.write_generation_seconds(clock())
