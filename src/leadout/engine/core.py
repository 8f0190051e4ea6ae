"""The engine's thread, and the door through which other threads reach it."""

import copy
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from leadout.backends.interface import PassInterruptedError
from leadout.engine.fairness import is_over_share
from leadout.engine.interface import EngineInfo, EngineStats, Listener, Request, Update
from leadout.engine.job import Job
from leadout.engine.pacing import Chunk, Pacer
from leadout.engine.progress import PrefillProgress
from leadout.engine.rounds import JobStep, RoundRunner
from leadout.engine.scheduler import Schedule, Scheduler
from leadout.errors import LeadoutError, OverloadedError, RequestError, engine_failure
from leadout.sampling.grammar import GrammarCompiler

log = logging.getLogger(__name__)

# How often an idle engine asks whether a paused request may go on.
_PAUSE_POLL_SECONDS = 0.02


class EngineCore:
    """The `Engine`. Only its own thread touches the scheduler and the model."""

    def __init__(
        self,
        info: EngineInfo,
        runner: RoundRunner,
        scheduler: Scheduler,
        stats: EngineStats,
        *,
        vocab_size: int,
        end_tokens: Collection[int],
        prefill_rows: int,
        max_queued: int,
        may_interrupt: bool,
    ) -> None:
        self.info = info
        self._runner = runner
        self._scheduler = scheduler
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._grammars = GrammarCompiler(info.tokenizer, end_tokens)
        self._pacer = Pacer(prefill_rows, moves_experts=info.slow_tier is not None)
        self._progress = PrefillProgress()
        self._max_queued = max_queued
        self._may_interrupt = may_interrupt
        # It guards the fields below, and is never held during a round.
        self._changed = threading.Condition()
        self._stats = stats
        self._arrivals: list[Job] = []
        self._waiting = Counter[bytes]()  # by owner
        self._all_admitted = True
        self._has_cancelled = False
        self._closing = False
        # The prompts of the round that is under way, if it has no other rows.
        self._interruptible: list[Job] = []
        self._thread = threading.Thread(target=self._run, name="leadout-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, request: Request, listener: Listener) -> Callable[[], None]:
        params = request.params.with_defaults(self.info.generation_config)
        self._check_length(len(request.prompt))
        self._check_tokens("the prompt", request.prompt)
        self._check_tokens("logit_bias", params.logit_bias)
        self._check_tokens("stop_token_ids", params.stop_token_ids)
        self._check_tokens("trace_decode_token_ids", params.trace_decode_token_ids or ())
        if reasoning := request.reasoning:
            own = [reasoning.start.token or 0, *reasoning.hand_over, *reasoning.closing]
            self._check_tokens("the reasoning's markup", own)
        grammar = params.grammar
        job = Job(
            replace(request, params=params),
            listener,
            tokenizer=self.info.tokenizer,
            end_tokens=self._end_tokens,
            max_model_len=self.info.max_model_len,
            constraint=self._grammars.compile(grammar, request.choices) if grammar else None,
        )
        with self._changed:
            if self._closing:
                raise OverloadedError("the engine has been shut down")
            # Those that have only just arrived do not count while there is room to run them.
            room = self._scheduler.cache.slots - self._stats.running if self._all_admitted else 0
            is_full = self._stats.waiting - room >= self._max_queued
            if is_full and is_over_share(self._waiting, request.owner, self._max_queued):
                raise OverloadedError(f"{self._max_queued} requests are waiting; try again later")
            self._arrivals.append(job)
            self._stats.waiting += 1
            self._waiting[request.owner] += 1
            self._changed.notify()

        def cancel() -> None:
            with self._changed:
                job.cancelled = self._has_cancelled = True
                self._interrupt_if_unwanted()

        return cancel

    def stats(self) -> EngineStats:
        with self._changed:
            return copy.deepcopy(self._stats)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._interrupt_if_unwanted()
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _interrupt_if_unwanted(self) -> None:
        jobs = self._interruptible
        if jobs and (self._closing or all(job.cancelled for job in jobs)):
            self._runner.backend.interrupt(True)

    @contextmanager
    def _open_to_interruption(self, schedule: Schedule) -> Iterator[None]:
        """A chunk can take minutes where experts are on disk."""
        with self._changed:
            if self._may_interrupt and not schedule.decoding:
                self._interruptible = [job for job, _ in schedule.prefilling]
                self._interrupt_if_unwanted()
        try:
            yield
        finally:
            with self._changed:
                self._interruptible = []
                self._runner.backend.interrupt(False)

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise RequestError("the prompt is empty")
        if length >= self.info.max_model_len:
            raise RequestError(
                f"the prompt has {length} tokens, but the maximum context length is "
                f"{self.info.max_model_len} tokens, reply included; shorten the prompt"
            )

    def _check_tokens(self, name: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if type(token) is not int or not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{name} holds the token {token!r}; ids are from 0 to {self._vocab_size - 1}"
                )

    def _run(self) -> None:
        try:
            with torch.inference_mode():
                while self._await_work():
                    has_run = self._round()
                    if disk := self._scheduler.cache.disk:
                        disk.advance(wait=not has_run)
                self._end_jobs()
                self._scheduler.cache.shut_down()
        finally:
            backend = self._runner.backend
            self._end_jobs()
            del self._runner, self._scheduler  # the weights and the cache
            backend.leave_thread()

    def _end_jobs(self) -> None:
        with self._changed:
            self._closing = True
            arrivals, self._arrivals = self._arrivals, []
        jobs = self._scheduler.jobs
        for job in (*jobs, *arrivals):
            _deliver(job, OverloadedError("the engine was shut down before the reply ended"))
        for job in jobs:
            self._scheduler.remove(job)

    def _await_work(self) -> bool:
        scheduler = self._scheduler
        with self._changed:
            while not self._closing:
                for job in self._arrivals:
                    scheduler.add(job)
                self._arrivals.clear()
                if self._has_cancelled:
                    self._has_cancelled = False
                    for job in scheduler.jobs:
                        if job.cancelled:
                            scheduler.remove(job)
                scheduler.follow_clients()
                self._count_jobs()
                if scheduler.running or scheduler.waiting:
                    return True
                self._all_admitted = True
                if scheduler.cache.disk and scheduler.cache.disk.is_busy:
                    return True
                self._changed.wait(_PAUSE_POLL_SECONDS if scheduler.paused else None)
        return False

    def _round(self) -> bool:
        """Whether there was anything to compute."""
        schedule = self._scheduler.schedule(self._pacer.rows)
        with self._changed:
            self._all_admitted = not self._scheduler.waiting
            self._count_jobs()
        if not (schedule.decoding or schedule.prefilling):
            return False
        chunks = [Chunk(job.computed, rows) for job, rows in schedule.prefilling]
        started = time.perf_counter()
        try:
            with self._open_to_interruption(schedule):
                steps = self._runner.run(schedule)
        except PassInterruptedError:
            self._pacer.give_up(chunks)
            return True
        except Exception as error:
            log.exception("A round failed. Its requests end with an error; the others go on.")
            failure = error if isinstance(error, LeadoutError) else engine_failure(error)
            steps = [
                JobStep(job, 0, error=failure) for job, _ in schedule.decoding + schedule.prefilling
            ]
        seconds = time.perf_counter() - started
        self._pacer.observe(chunks, seconds)
        for job, rows in schedule.prefilling:
            self._progress.note(job, rows, seconds)

        with self._changed:
            for step in steps:
                self._account(step)
            self._count_experts()
            if self._runner.policy:
                self._stats.drafter_warning = self._runner.policy.warning
            self._count_jobs()
        for step in steps:
            if step.tokens or step.error:
                update = step.error or _update(step)
                if not _deliver(step.job, update) and not (step.error or step.job.finish):
                    self._scheduler.remove(step.job)
        return True

    def _account(self, step: JobStep) -> None:
        job = step.job
        if not step.error:
            computed = len(job.tokens) - 1 if step.tokens else job.computed + step.known
            self._scheduler.advance(job, computed)
            self._stats.generated_tokens += len(step.tokens)
            if step.draft:
                outcome = step.draft.source, computed, len(step.drafted), step.accepted
                job.speculation.record(*outcome)
                self._stats.speculation.record(*outcome)
        if step.error or job.finish:
            self._scheduler.remove(job)

    def _count_experts(self) -> None:
        if experts := self._runner.experts:
            stats = self._stats
            stats.expert_reads = self._runner.backend.experts_read
            stats.expert_misses, stats.expert_missed_bytes = experts.misses, experts.missed_bytes

    def _count_jobs(self) -> None:
        self._stats.running = len(self._scheduler.running)
        self._waiting = self._scheduler.waiting.lengths()
        self._waiting.update(job.request.owner for job in self._arrivals)
        self._stats.waiting = self._waiting.total()
        self._stats.cache_usage = self._scheduler.cache.usage


def _update(step: JobStep) -> Update:
    job = step.job
    is_first = len(job.tokens) - len(step.tokens) == job.prompt_length
    scores = job.prompt_logprobs if is_first else ()
    cached = (job.cached_tokens or 0) if is_first else 0
    return Update(step.tokens, job.finish, len(step.drafted), scores, cached)


def _deliver(job: Job, update: Update | LeadoutError) -> bool:
    try:
        job.listener(update)
    except Exception:
        log.exception("%sThe request's listener failed, so it is dropped.", job.request.tag)
        return False
    return True
