"""Sharing the queue, the running places and a prefill chunk between API keys.

Keys are equals, whatever they ask for. A request's priority counts only against its own key's other
requests, so no client gains on another by choosing one. As in vLLM, a lower number goes first.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from leadout.engine.job import Job

# How far down its key's line a short prompt may be, to start before the long ones that wait.
_LOOK_AHEAD = 32


class Queue:
    """A line for each key, in the order of priority and then of arrival."""

    def __init__(self) -> None:
        # The key that has waited longest for a turn comes first.
        self._lines: dict[bytes, list[Job]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def __iter__(self) -> Iterator[Job]:
        return chain.from_iterable(self._lines.values())

    def lengths(self) -> Counter[bytes]:
        return Counter({owner: len(line) for owner, line in self._lines.items()})

    def add(self, job: Job, *, first: bool = False) -> None:
        """With `first`, it goes before the others of its priority."""
        line = self._lines.setdefault(job.request.owner, [])
        find = bisect_left if first else bisect_right
        line.insert(find(line, _priority(job), key=_priority), job)

    def remove(self, job: Job, *, had_turn: bool = False) -> None:
        line = self._lines[owner := job.request.owner]
        line.remove(job)
        if had_turn or not line:
            del self._lines[owner]
        if line:
            self._lines[owner] = line

    def in_turn(self, running: Sequence[Job]) -> list[Job]:
        """The keys that have fewest requests running come first."""
        held = _owners(running)
        heads = [
            (held[owner] + place, job)
            for owner, line in self._lines.items()
            for place, job in enumerate(line[:_LOOK_AHEAD])
        ]
        return [job for _, job in sorted(heads, key=lambda head: head[0])]


def is_over_share(waiting: Counter[bytes], owner: bytes, places: int) -> bool:
    """A full queue still takes a key that has less than an equal part of it."""
    return waiting[owner] * len({owner, *waiting}) >= places


def least_deserving(running: Sequence[Job]) -> Job:
    """Of the key that runs most, the least urgent request, and of those the newest."""
    held, newest_first = _owners(running), running[::-1]
    owner = max((job.request.owner for job in newest_first), key=held.__getitem__)
    return max((job for job in newest_first if job.request.owner == owner), key=_priority)


def rival_of(job: Job, running: Sequence[Job]) -> Job | None:
    """The request that must make room for this one, since its key would still run no fewer."""
    held = _owners(running)
    is_unfair = max(held.values(), default=0) > held[job.request.owner] + 1
    return least_deserving(running) if is_unfair else None


def goes_before(job: Job, other: Job) -> bool:
    """Whether it is of the same key, and at least as urgent."""
    return job.request.owner == other.request.owner and _priority(job) <= _priority(other)


def share_out(jobs: Sequence[Job], rows: int) -> list[tuple[Job, int]]:
    """Each key gets an equal part of a chunk, and what one does not need goes to the others."""
    by_owner: dict[bytes, list[Job]] = {}
    for job in jobs:
        by_owner.setdefault(job.request.owner, []).append(job)
    chunks = dict.fromkeys(jobs, 0)
    modest_first = sorted(by_owner.values(), key=lambda own: sum(job.uncomputed for job in own))
    for index, own in enumerate(modest_first):
        chunks |= (taken := _within_key(own, -(-rows // (len(modest_first) - index))))
        rows -= sum(taken.values())
    return [(job, count) for job, count in chunks.items() if count]


def _within_key(jobs: Sequence[Job], rows: int) -> dict[Job, int]:
    """Short prompts go first, but the oldest of the most urgent keeps half, and never starves."""
    oldest = min(jobs, key=_priority)
    chunks = dict.fromkeys(jobs, 0) | {oldest: min(oldest.uncomputed, (rows + 1) // 2)}
    rows -= chunks[oldest]
    for job in sorted(jobs, key=lambda job: (_priority(job), job.uncomputed)):
        more = min(job.uncomputed - chunks[job], rows)
        chunks[job], rows = chunks[job] + more, rows - more
    return chunks


def _owners(jobs: Iterable[Job]) -> Counter[bytes]:
    return Counter(job.request.owner for job in jobs)


def _priority(job: Job) -> int:
    return job.request.priority
