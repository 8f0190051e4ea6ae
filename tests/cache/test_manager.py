"""The scheduler and the cache without a model: a page holds the prefix that was written to it."""

import random

import pytest

from leadout.backends.interface import PAGE_TOKENS
from leadout.cache.manager import KvCache
from leadout.cache.sizing import CacheDemand
from leadout.engine.interface import EngineStats, Request
from leadout.engine.scheduler import Scheduler

MAX_LENGTH, DEPTH, CHUNK = 300, 9, 70


class FakeJob:
    def __init__(self, tokens, max_length, branch_points):
        self.tokens, self.prompt_length, self.max_length = tokens, len(tokens), max_length
        self.request = Request(prompt=tokens, branch_points=branch_points)
        self.computed, self.cached_tokens = 0, None

    @property
    def uncomputed(self):
        return len(self.tokens) - self.computed


class Memory:
    def __init__(self, windows):
        self.windows, self.tables, self.cells = windows, {}, {}

    def write_table(self, window, slot, first, pages):
        self.tables.update(((window, slot, first + i), page) for i, page in enumerate(pages))

    def cell(self, window, job, position):
        return (
            window,
            self.tables[window, job.slot, position // PAGE_TOKENS],
            position % PAGE_TOKENS,
        )

    def write(self, job, tokens):
        for window in self.windows:
            for position in range(job.computed, len(tokens)):
                self.cells[self.cell(window, job, position)] = tuple(tokens[: position + 1])

    def check(self, job, tokens):
        for window in self.windows:
            for position in range(max(job.computed - (window or 10**6) + 1, 0), len(tokens)):
                assert self.cells[self.cell(window, job, position)] == tuple(tokens[: position + 1])


@pytest.mark.parametrize("windows", [[None], [None, 40], [33], [None, 1, 64]])
@pytest.mark.parametrize("spare_pages", [0, 25, 400])
def test_every_row_sees_its_own_past_and_no_page_leaks(windows, spare_pages):
    rng, memory, stats = random.Random(spare_pages), Memory(windows), EngineStats()
    demand = CacheDemand(
        page_bytes=dict.fromkeys(windows, 1),
        max_model_len=MAX_LENGTH,
        max_num_seqs=200,
        max_round_rows=CHUNK,
        max_draft_tokens=DEPTH,
    )
    plan = demand.plan(demand.least_bytes + spare_pages, take_all=True)
    assert plan.nbytes <= demand.least_bytes + spare_pages
    cache = KvCache(plan, memory.write_table, keep_prefixes=True)
    scheduler, texts, left = Scheduler(cache, stats, DEPTH), [[]], 60

    while left or scheduler.running or scheduler.waiting:
        if left and rng.random() < 0.2:
            left, earlier = left - 1, rng.choice(texts[-3:])
            prompt = earlier[: rng.choice([rng.randrange(250), 250])] + rng.choices(range(9), k=40)
            texts.append(prompt)
            length = min(len(prompt) + rng.randrange(1, 120), MAX_LENGTH)
            scheduler.add(FakeJob(prompt, length, [rng.randrange(len(prompt))]))
        if scheduler.running and rng.random() < 0.01:
            scheduler.remove(rng.choice([*scheduler.running, *scheduler.waiting]))
        schedule = scheduler.schedule(CHUNK, CHUNK // 2)
        assert (
            schedule.decoding or schedule.prefilling or not (scheduler.running or scheduler.waiting)
        )
        assert sum(rows for _, rows in schedule.prefilling) <= CHUNK

        rows = [
            (job, job.tokens + rng.choices(range(9), k=room)) for job, room in schedule.decoding
        ]
        rows += [(job, job.tokens[: job.computed + count]) for job, count in schedule.prefilling]
        for job, tokens in rows:
            memory.write(job, tokens)
        for job, tokens in rows:
            memory.check(job, tokens)
            if len(tokens) >= len(job.tokens):
                tokens = tokens[: rng.randint(len(job.tokens), len(tokens))]
                job.tokens[:] = [*tokens, rng.randrange(9)]
            scheduler.advance(job, len(tokens))
            if len(job.tokens) >= job.max_length:
                scheduler.remove(job)
    assert cache.usage == 0
    assert stats.prefix_hit_tokens > 0


def test_only_full_layers_grow_with_the_context():
    def least(length):
        """Laguna-S with its drafter, in FP8."""
        return CacheDemand(
            page_bytes={None: 12 * 2048 * PAGE_TOKENS, 512: 42 * 2048 * PAGE_TOKENS},
            max_model_len=length,
            max_num_seqs=32,
            max_round_rows=512,
            max_draft_tokens=31,
        ).least_bytes

    assert least(262_144) - least(8192) == (262_144 - 8192) * 24 * 1024
