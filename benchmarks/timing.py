"""Timing on a machine whose speed drifts: sides take turns, and samples are compared in pairs.

It imports only the standard library, since another build's interpreter runs it too.
"""

import os
import time
from statistics import median
from typing import NamedTuple

# Long enough for the last engine's workers to stop spinning.
HANDOVER_SECONDS = 0.004


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def in_turns(sides, turns):
    """What each side returns for each of `turns`. Their order is reversed after every turn."""
    results = [[] for _ in sides]
    order = list(zip(sides, results, strict=True))
    for turn in turns:
        for side, own in order:
            time.sleep(HANDOVER_SECONDS)
            own.append(side(turn))
        order.reverse()
    return results


def ratios(ours, theirs):
    return sorted(a / b for a, b in zip(ours, theirs, strict=True))


def median_ratio(ours, theirs):
    return median(ratios(ours, theirs))


def paired(ours, theirs):
    """A table's cells: each side's median, and the median ratio with its middle half."""
    each = ratios(ours, theirs)
    low, high = each[len(each) // 4], each[-1 - len(each) // 4]
    ratio = f"{median(each):.3f} ({low:.3f} to {high:.3f})"
    return f"{median(ours):.1f}", f"{median(theirs):.1f}", ratio


class Reply(NamedTuple):
    # The tokens of each round.
    steps: list[list[int]]
    prefill_seconds: float
    decode_seconds: float

    @property
    def tokens(self):
        return [token for step in self.steps for token in step]

    @property
    def decode_rate(self):
        return sum(map(len, self.steps[1:])) / self.decode_seconds


def generate(model, prompt, tokens, **sampling):
    """Exactly so many tokens through the Python API, greedy by default. It may use the cache."""
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "loop_guard": "off"}
    steps, times = [], [time.perf_counter()]
    for part in model.stream(prompt, **options | sampling):
        steps.append(list(part.token_ids))
        times.append(time.perf_counter())
    return Reply(steps, times[1] - times[0], times[-1] - times[1])


def drop_from_page_cache(paths):
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
