"""One round: draft, run the model once over every scheduled row, and commit what holds.

Plain decoding is a round with an empty draft, and a prefill chunk is one with known tokens.

A back end turns a row to NaN if its keys or values are not finite, and a segment's last row with
it. So each segment yields logits, and its pages count as computed only once those prove finite.
"""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from leadout.backends.batch import Batch, BatchBuffer, Segment
from leadout.backends.interface import NO_TOKEN, Activations, Backend, Pick, Picked, Span
from leadout.cache.experts import ExpertCache
from leadout.engine.interface import Origin, Token
from leadout.engine.job import Job
from leadout.engine.scheduler import Schedule
from leadout.errors import LeadoutError, RequestError, engine_failure
from leadout.models.decoder import Decoder
from leadout.sampling.sampler import allows
from leadout.speculation.cost import Load
from leadout.speculation.drafters.interface import Draft, ModelDrafter
from leadout.speculation.drafters.ngram import CopyDrafter
from leadout.speculation.policy import Policy

log = logging.getLogger(__name__)

_UNDRAFTED = ("target", "guard")
_NOT_FINITE = (
    "the model's logits are not finite, so its weights may be damaged; "
    "download or export the checkpoint again"
)


@dataclass
class JobStep:
    """One job's part in a round, and what came of it."""

    job: Job
    # The job's own tokens that are computed, before any drafted ones.
    known: int
    draft: Draft | None = None
    tokens: list[Token] = field(default_factory=list)
    error: LeadoutError | None = None

    @property
    def drafted(self) -> Sequence[int]:
        return self.draft.tokens if self.draft else ()

    @property
    def accepted(self) -> int:
        return sum(token.origin not in _UNDRAFTED for token in self.tokens)

    @property
    def is_mid_prompt(self) -> bool:
        return not self.tokens and self.known < self.job.uncomputed

    @property
    def needs_probe(self) -> bool:
        return self.is_mid_prompt or self.job.guard.forced is not None

    @contextmanager
    def own_failure(self) -> Iterator[None]:
        """An error in here ends this job and no other."""
        try:
            yield
        except LeadoutError as error:
            self.error = error
        except Exception as error:
            log.exception("%sThe request failed.", self.job.request.tag)
            self.error = engine_failure(error)

    def segment(self) -> Segment:
        job = self.job
        tokens = [*job.tokens[job.computed : job.computed + self.known], *self.drafted]
        return Segment(job.slot, job.computed, tokens, 1 + len(self.drafted))

    def picks(self, first_row: int, *, ahead: bool) -> list[Pick]:
        """For its next row and, if `ahead`, for the rows after it as if the draft held.

        Where the logits choose no token, the first pick is a probe, which only tests them.
        """
        job, place = self.job, len(self.tokens)
        row = first_row + place
        if self.is_mid_prompt:
            return [Pick(row)]
        if job.guard.forced is not None:
            return [Pick(row), job.sampler.picks(row)[0]._replace(forced=job.guard.forced)]
        return job.sampler.picks(row, self.drafted[place:] if ahead else ())


@dataclass(frozen=True, kw_only=True)
class RoundRunner:
    backend: Backend
    decoder: Decoder
    drafter: ModelDrafter | None
    policy: Policy | None
    buffer: BatchBuffer
    max_draft_rows: int
    # The policy's, if it has one. It learns from finished replies.
    copier: CopyDrafter | None = None
    # Only where some experts are in a slow tier.
    experts: ExpertCache | None = None

    def run(self, schedule: Schedule) -> list[JobStep]:
        # No drafter can foresee the guard's tokens, and missing them would count against it.
        limits = {
            job: limit
            for job, limit in schedule.decoding
            if job.request.speculate and job.guard.forced is None
        }
        streams = list(limits)
        drafts: Sequence[Draft | None] = [None] * len(streams)
        if self.policy and streams:
            drafts = self.policy.plan(streams, list(limits.values()), self.max_draft_rows)
        steps = [JobStep(job, 1, draft) for job, draft in zip(streams, drafts, strict=True)]
        steps += [JobStep(job, 1) for job, _ in schedule.decoding if job not in limits]
        steps += [JobStep(job, rows) for job, rows in schedule.prefilling]
        segments = [step.segment() for step in steps]

        started, experts = time.perf_counter(), self.backend.experts_read
        self._commit(steps, segments, self.forward(segments, steps))
        if self.drafter:
            self.drafter.settle(_held_spans(steps, segments))
        seconds, load = time.perf_counter() - started, load_of(segments)
        misses = self.place_experts(load.rows)
        if self.policy and streams:
            if not schedule.prefilling:
                self.policy.observe(load, seconds, self.backend.experts_read - experts, misses)
            for step in steps[: len(streams)]:
                if step.tokens:
                    self.policy.settle(step.job, [token.id for token in step.tokens])
        for step in steps:
            if self.copier and step.job.finish:
                self.copier.finish(step.job)
        return steps

    def place_experts(self, rows: int) -> int:
        """After a pass that has been waited for. Returns its misses."""
        return self.experts.after_round(rows) if self.experts else 0

    def forward(self, segments: Sequence[Segment], steps: Sequence[JobStep] = ()) -> Activations:
        """Each of `steps` scores its prompt from its segment, if it was asked to."""
        batch = self.buffer.fill(segments)
        residuals = self.decoder.residuals(batch)
        first_row = 0
        for step, segment in zip(steps, segments, strict=False):
            if positions := step.job.unscored(step.known):
                with step.own_failure():
                    self._score(step.job, positions, first_row, residuals, batch)
            first_row += len(segment.tokens)
        logits = self.decoder.logits(residuals, batch.output_rows, batch.spans)
        if self.drafter:
            self.drafter.follow(batch)
        return logits

    def _score(
        self, job: Job, positions: range, first_row: int, residuals: Activations, batch: Batch
    ) -> None:
        """No more rows of logits exist at once than in a round with drafts."""
        count, offset = job.request.params.prompt_logprobs, first_row - job.computed
        for start in range(0, len(positions), self.max_draft_rows):
            tile = positions[start : start + self.max_draft_rows]
            rows = self.buffer.rows(range(tile.start + offset, tile.stop + offset))
            following = job.tokens[tile.start + 1 : tile.stop + 1]
            picks = [Pick(row, forced=token, logprobs=count) for row, token in enumerate(following)]
            logits = self.decoder.logits(residuals, rows, batch.spans)
            for picked in self.backend.pick(logits, picks):
                if not (picked.logprobs and math.isfinite(picked.logprobs.chosen)):
                    raise LeadoutError(_NOT_FINITE)
                job.prompt_logprobs.append(picked.logprobs)
            del logits  # or the next tile's would be allocated beside them

    def _commit(
        self, steps: Sequence[JobStep], segments: Sequence[Segment], logits: Activations
    ) -> None:
        """Each job takes its rows in turn, so its sampler has seen every token before the next.

        A GPU picks all the rows at once, to be waited for once. A CPU picks only those reached.
        """
        live, row = [], 0
        for step, segment in zip(steps, segments, strict=True):
            if not step.error:
                live.append((step, row))
            row += segment.outputs
        while live:
            picks: list[Pick] = []
            turns = []
            for step, row in live:
                with step.own_failure():
                    own = step.picks(row, ahead=self.backend.is_asynchronous)
                    turns.append((step, row, range(len(picks), len(picks) + len(own))))
                    picks += own
            picked, live = self.backend.pick(logits, picks), []
            for step, row, indices in turns:
                with step.own_failure():
                    if step.needs_probe and picked[indices[0]].token == NO_TOKEN:
                        raise LeadoutError(_NOT_FINITE)
                    real = indices[1:] if step.needs_probe else indices
                    holds = (self._commit_token(step, picks[i], picked[i], logits) for i in real)
                    if real and all(holds):
                        live.append((step, row))

    def _commit_token(self, step: JobStep, pick: Pick, picked: Picked, logits: Activations) -> bool:
        """Whether the next row holds too: it does if it was computed from this very token."""
        job, place = step.job, len(step.tokens)
        if job.traced is not None and picked.token not in (NO_TOKEN, job.traced):
            picked = self._follow_trace(job, job.traced, pick, picked, logits)
        origin: Origin = "target"
        if pick.forced is not None:
            origin = "guard"
        elif picked.token == NO_TOKEN:
            if self.backend.pick(logits, [Pick(pick.row)])[0].token == NO_TOKEN:
                raise LeadoutError(_NOT_FINITE)
            raise RequestError("the grammar, min_tokens and stop tokens together allow no token")
        elif picked.logprobs and not math.isfinite(picked.logprobs.chosen):
            raise LeadoutError(_NOT_FINITE)  # at a token that the grammar had ruled out
        elif step.draft and place < len(step.drafted) and step.drafted[place] == picked.token:
            origin = step.draft.source
        step.tokens.append(job.commit(picked.token, origin, picked.logprobs))
        # The next row's pick may have been prepared before the guard stepped in.
        return origin not in _UNDRAFTED and job.finish is None and job.guard.forced is None

    def _follow_trace(
        self, job: Job, token: int, pick: Pick, picked: Picked, logits: Activations
    ) -> Picked:
        """The row has been sampled all the same, so that a traced reply costs what any does."""
        if not allows(pick, token):
            place = len(job.tokens) - job.prompt_length
            raise RequestError(f"the output's grammar rules out trace_decode_token_ids[{place}]")
        if pick.logprobs is None:
            return picked._replace(token=token)
        return self.backend.pick(logits, [Pick(pick.row, forced=token, logprobs=pick.logprobs)])[0]


def _held_spans(steps: Sequence[JobStep], segments: Sequence[Segment]) -> list[tuple[Job, Span]]:
    """A reply's last token has no row that counts, even if it was drafted."""
    held, row = [], 0
    for step, segment in zip(steps, segments, strict=True):
        if not step.error:
            rows = step.known + max(len(step.tokens) - 1, 0)
            held.append((step.job, Span(row, rows, segment.first_position, segment.slot)))
        row += len(segment.tokens)
    return held


def load_of(segments: Sequence[Segment]) -> Load:
    return Load(
        len(segments),
        sum(len(segment.tokens) for segment in segments),
        sum(segment.first_position + 1 for segment in segments),
        sum((segment.first_position + 1) * len(segment.tokens) for segment in segments),
    )
