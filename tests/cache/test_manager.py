import random

import pytest

from leadout.backends.paging import FULL, PAGE_TOKENS
from leadout.cache import snapshots
from leadout.cache.manager import KvCache
from leadout.cache.sizing import CacheDemand
from leadout.engine.interface import EngineStats
from leadout.engine.scheduler import Scheduler
from support.page_model import FakeJob, FlakyDisk, Memory, group_of

MAX_LENGTH, DEPTH, CHUNK = 300, 9, 70


@pytest.mark.parametrize(
    "windows", [[None], [None, 40], [33], [None, 1, 64], [None, "state"], ["state", None, 40]]
)
@pytest.mark.parametrize("spare_pages", [0, 25, 400])
@pytest.mark.parametrize("has_disk", [False, True])
def test_every_row_sees_its_own_past_and_no_page_leaks(windows, spare_pages, has_disk, monkeypatch):
    # Replies this short then have snapshots, and thin them out.
    monkeypatch.setattr(snapshots, "_STEPS", [1, 4])
    groups = list(map(group_of, windows))
    lookahead = int(windows == [None, "state"])
    rng, memory, stats = random.Random(spare_pages), Memory(groups, lookahead), EngineStats()
    demand = CacheDemand(
        page_bytes=dict.fromkeys(groups, 1),
        max_model_len=MAX_LENGTH,
        max_num_seqs=200,
        max_round_rows=CHUNK,
        max_draft_tokens=DEPTH,
        lookahead=lookahead,
    )
    plan = demand.plan(demand.least_bytes + spare_pages, take_all=True)
    assert plan.nbytes <= demand.least_bytes + spare_pages
    disk = FlakyDisk(memory, rng) if has_disk else None
    cache = KvCache(plan, memory.write_table, keep_prefixes=True, disk=disk)
    scheduler, texts, left = Scheduler(cache, stats, DEPTH), [[]], 60

    while left or scheduler.running or scheduler.waiting:
        if left and rng.random() < 0.2:
            left, earlier = left - 1, rng.choice(texts[-3:])
            prompt = earlier[: rng.choice([rng.randrange(250), 250])] + rng.choices(range(9), k=40)
            texts.append(prompt)
            length = min(len(prompt) + rng.randrange(1, rng.choice([120, 250])), MAX_LENGTH)
            scheduler.add(FakeJob(prompt, length, [rng.randrange(len(prompt))]))
        if scheduler.running and rng.random() < 0.01:
            scheduler.remove(rng.choice([*scheduler.running, *scheduler.waiting]))
        schedule = scheduler.schedule(lambda _, beside: CHUNK // 2 if beside else CHUNK)
        has_work = schedule.decoding or schedule.prefilling or scheduler._restoring
        assert has_work or not (scheduler.running or scheduler.waiting)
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
            memory.settle(job, len(tokens))
            scheduler.advance(job, len(tokens))
            if len(job.tokens) >= job.max_length:
                scheduler.remove(job)
        if has_disk:
            cache.disk.advance(wait=False)
    assert all(pool.available == pool.size for pool in cache.pools.values())
    assert stats.prefix_disk_hit_tokens > 0 or not has_disk or spare_pages
    assert stats.prefix_hit_tokens > 0


def test_only_full_layers_grow_with_the_context():
    def least(length):
        """Laguna-S with its drafter, in FP8."""
        return CacheDemand(
            page_bytes={FULL: 12 * 2048 * PAGE_TOKENS, group_of(512): 42 * 2048 * PAGE_TOKENS},
            max_model_len=length,
            max_num_seqs=32,
            max_round_rows=512,
            max_draft_tokens=31,
        ).least_bytes

    assert least(262_144) - least(8192) == (262_144 - 8192) * 24 * 1024
