"""Which requests run in a round, and with how many rows. It knows nothing of tensors."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from leadout.cache.lease import Lease
from leadout.cache.manager import KvCache
from leadout.engine import fairness
from leadout.engine.interface import EngineStats
from leadout.engine.job import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    # Each with the longest draft that it has room for.
    decoding: list[tuple[Job, int]]
    # Each with the length of its chunk.
    prefilling: list[tuple[Job, int]]


class Scheduler:
    """`fairness` says whose turn it is, and which request waits again when the cache is full."""

    def __init__(self, cache: KvCache, stats: EngineStats, max_draft_tokens: int) -> None:
        self.cache = cache
        self.waiting = fairness.Queue()
        self.running: list[Job] = []
        # Their clients are not reading. They hold no slot, and resume from what is still cached.
        self.paused: list[Job] = []
        self._leases: dict[Job, Lease] = {}
        # Those that are being prefilled over several rounds.
        self._long_prompts: list[Job] = []
        # It is among the running ones, but has no rows until its pages have come from the disk.
        self._restoring: Job | None = None
        # Looking up a long prompt is costly, so it is not repeated until a request leaves, or
        # until the one that it waits behind could have changed the answer.
        self._waits_behind: dict[Job, Job] = {}
        self._cache_is_full = False
        self._stats = stats
        self._max_draft_tokens = max_draft_tokens

    @property
    def jobs(self) -> list[Job]:
        return [*self.running, *self.waiting, *self.paused]

    def add(self, job: Job) -> None:
        request = job.request
        keep = request.reuse_cached_prefix
        reuse = keep and request.params.prompt_logprobs is None
        reasoning_end = request.reasoning.end.token if request.reasoning else None
        self._leases[job] = Lease(
            job.tokens,
            request.branch_points,
            reuse,
            request.cache_salt,
            keep,
            reasoning_end,
            is_recurrent=self.cache.is_recurrent,
            lookahead=self.cache.lookahead,
        )
        self.waiting.add(job)
        self._cache_is_full = False  # it may be the next in turn

    def remove(self, job: Job) -> None:
        self._cache_is_full = False
        if job in self.running:
            self._evict(job)
        else:
            (self.paused if job in self.paused else self.waiting).remove(job)
        del self._leases[job]
        self._waits_behind.pop(job, None)

    def follow_clients(self) -> None:
        """Set aside the requests that ask to pause, and queue those that no longer do."""
        for job in [job for job in self.paused if not job.request.is_paused()]:
            self.paused.remove(job)
            self.waiting.add(job)
        for job in [job for job in self.running if job.request.is_paused()]:
            self._evict(job)
            self.paused.append(job)

    def advance(self, job: Job, computed: int) -> None:
        job.computed = job.request.status.computed_tokens = computed
        if self.cache.advance(self._leases[job], computed):
            self._cache_is_full = False

    def schedule(self, chunk_rows: Callable[[int, bool], int]) -> Schedule:
        """`chunk_rows` takes a position, and whether streams are running."""
        for job in list(self.running):
            while job in self.running and not self._reserve(job, job.computed + 1):
                self._preempt(fairness.least_deserving(self.running))
        self._finish_restore()
        # Wherever it resumes, a short turn of a conversation need not wait for a long prompt.
        self._admit(chunk_rows(0, False))

        ready = [job for job in self.running if job is not self._restoring]
        streams = [job for job in ready if job.uncomputed == 1]
        streams = [job for job in streams if self._reserve(job, len(job.tokens))]
        prompts = [job for job in ready if job.uncomputed > 1]
        deepest = max((job.computed for job in prompts), default=0)
        chunks = fairness.share_out(prompts, chunk_rows(deepest, bool(streams))) if prompts else []
        prefilling = [
            (job, rows) for job, rows in chunks if self._reserve(job, job.computed + rows)
        ]
        return Schedule([(job, self._draft_room(job)) for job in streams], prefilling)

    def _reserve(self, job: Job, length: int) -> bool:
        return self.cache.reserve(self._leases[job], length)

    def _draft_room(self, job: Job) -> int:
        limit = min(self._max_draft_tokens, job.max_length - len(job.tokens) - 1)
        return (
            limit if limit and self._reserve(job, len(job.tokens) + self._max_draft_tokens) else 0
        )

    def _preempt(self, job: Job) -> None:
        self._evict(job)
        self.waiting.add(job, first=True)
        self._stats.preemptions += 1

    def _evict(self, job: Job) -> None:
        self.running.remove(job)
        if job in self._long_prompts:
            self._long_prompts.remove(job)
        job.request.status.place = "waiting"
        self.cache.close(self._leases[job])
        if job is self._restoring:
            self._restoring = None
        self._cache_is_full = False

    def _admit(self, prefill_rows: int) -> None:
        if not self.waiting or self._cache_is_full:
            return
        self._long_prompts = [job for job in self._long_prompts if job.uncomputed > 1]
        if not self.cache.has_slot and not self._long_prompts:
            self._make_way()
        for job in self.waiting.in_turn(self.running):
            if not (self.cache.has_slot or fairness.rival_of(job, self.running)):
                return
            if self._still_waits(job, prefill_rows):
                continue
            prefix = self.cache.find_prefix(self._leases[job])
            is_long = len(job.tokens) - prefix.tokens > prefill_rows
            # A long prompt gains nothing by starting beside another of its key, and may share its
            # prefix. So it is with two that are read from the disk.
            own = next(
                (each for each in self._long_prompts if fairness.goes_before(each, job)), None
            )
            if ahead := (is_long and own) or (prefix.needs_disk and self._restoring):
                self._waits_behind[job] = ahead
                continue
            while not (self.cache.has_slot and self.cache.open(self._leases[job], prefix)):
                if not (rival := fairness.rival_of(job, self.running)):
                    self._cache_is_full = True
                    return
                self._preempt(rival)
            self._start(job, prefix.tokens)
            if is_long:
                self._long_prompts.append(job)

    def _start(self, job: Job, cached_tokens: int) -> None:
        lease, status = self._leases[job], job.request.status
        job.slot = lease.slot
        job.computed = status.computed_tokens = cached_tokens
        self.waiting.remove(job, had_turn=True)
        self._waits_behind.pop(job, None)
        self.running.append(job)
        if job.cached_tokens is None:
            job.admitted_at = status.admitted_at = time.monotonic()
            status.parted_at = lease.parted_at
        if lease.unrestored:
            self._restoring, status.place = job, "restoring"
        else:
            self._set_running(job)

    def _still_waits(self, job: Job, prefill_rows: int) -> bool:
        if not (ahead := self._waits_behind.get(job)):
            return False
        if ahead is self._restoring:
            return True
        enough = len(job.tokens) - prefill_rows
        return ahead in self._long_prompts and not self.cache.may_cover(self._leases[job], enough)

    def _finish_restore(self) -> None:
        if not (job := self._restoring) or (is_whole := self.cache.finish_restore()) is None:
            return
        self._restoring = None
        # It may go on to a long prefill, which those that waited for the disk need not wait for.
        self._waits_behind = {
            own: ahead for own, ahead in self._waits_behind.items() if ahead is not job
        }
        if is_whole:
            self._set_running(job)
        else:
            self._evict(job)
            self.waiting.add(job, first=True)

    def _set_running(self, job: Job) -> None:
        lease, stats, status = self._leases[job], self._stats, job.request.status
        status.place = "running"
        if job.cached_tokens is not None:
            return
        job.cached_tokens = status.cached_tokens = job.computed
        stats.prompt_tokens += job.prompt_length
        stats.prefix_queried_tokens += job.prompt_length
        stats.prefix_hit_tokens += job.computed
        stats.prefix_disk_hit_tokens += lease.restored_tokens
        if (evicted := lease.once_cached_tokens - job.computed) > 0:
            if not stats.prefix_evicted_tokens:
                log.warning(
                    "%s%s tokens of a conversation are prefilled again, because the cache had no "
                    "room to keep them. To keep more, %s, raise --gpu-memory-utilization or "
                    "--kv-cache-memory-bytes, or use --kv-cache-dtype int8. This is said once.",
                    job.request.tag,
                    f"{evicted:,}",
                    "raise --kv-cache-dir-bytes" if self.cache.disk else "set --kv-cache-dir",
                )
            stats.prefix_evicted_tokens += evicted

    def _make_way(self) -> None:
        """Extra choices may fill idle slots, but keep only half from their key's other clients."""
        extras = [job for job in self.running if job.request.is_extra_choice]
        if 2 * len(extras) > self.cache.slots:
            for job in self.waiting:
                if not job.request.is_extra_choice and fairness.goes_before(job, extras[-1]):
                    self.waiting.remove(job)
                    self._preempt(extras[-1])
                    self.waiting.add(job, first=True)
                    return
