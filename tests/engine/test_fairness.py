"""The scheduler and the cache under several API keys, without a model."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from leadout.backends.paging import FULL, PAGE_TOKENS
from leadout.cache.manager import KvCache
from leadout.cache.sizing import CachePlan
from leadout.engine.interface import EngineStats
from leadout.engine.scheduler import Scheduler
from support.page_model import FakeJob

CHUNK = 256


class Server:
    def __init__(self, slots=8, tokens=10**5):
        pages = {FULL: tokens // PAGE_TOKENS}
        plan = CachePlan(pages=pages, max_running=slots, pages_per_slot=10**4, nbytes=0)
        cache = KvCache(plan, lambda *table: None, keep_prefixes=True)
        self.stats, self.fresh, self.ended = EngineStats(), itertools.count(), []
        self.scheduler = Scheduler(cache, self.stats, 0)

    def add(self, owner, prompt, reply=1, priority=0):
        job = FakeJob(list(itertools.islice(self.fresh, prompt)), prompt + reply)
        job.request = replace(job.request, owner=owner, priority=priority)
        self.scheduler.add(job)
        return job

    def step(self):
        """Returns the rows of each key."""
        schedule, rows = self.scheduler.schedule(lambda *_: CHUNK), Counter()
        assert sum(count for _, count in schedule.prefilling) <= CHUNK
        for job, count in [*((job, 1) for job, _ in schedule.decoding), *schedule.prefilling]:
            if count == job.uncomputed:
                job.tokens.append(next(self.fresh))
            self.scheduler.advance(job, job.computed + count)
            rows[job.request.owner] += count
            if len(job.tokens) == job.max_length:
                self.scheduler.remove(job)
                self.ended.append(job)
        return rows

    def finish(self):
        while self.scheduler.jobs:
            assert self.step()


@pytest.mark.parametrize(
    ("prompt", "reply", "room"),
    [(4000, 1, {}), (10, 5000, {}), (1000, 900, {"tokens": 4300})],
    ids=["long prompts", "every slot", "all of the cache"],
)
def test_another_keys_request_starts_at_once_whatever_one_key_holds(prompt, reply, room):
    server = Server(**room)
    for _ in range(100):
        server.add(b"busy", prompt, reply)
    for _ in range(20):
        server.step()
    other = server.add(b"other", 120)
    assert server.step()[b"other"] == 120 and other in server.ended


def test_keys_share_a_chunk_equally_however_many_prompts_they_have():
    server = Server()
    for length in (4000, 4000, 200, 200, 200):
        server.add(b"busy", length, priority=-100)
    server.add(b"other", 4000)
    assert server.step() == {b"busy": CHUNK // 2, b"other": CHUNK // 2}


def test_with_one_slot_keys_take_turns():
    server = Server(slots=1)
    for owner in b"aaaabbcc":
        server.add(bytes([owner]), 10, 3)
    server.finish()
    assert b"".join(job.request.owner for job in server.ended) == b"abcabcaa"


def test_priority_orders_a_keys_own_requests_and_no_others():
    server = Server(slots=1)
    late, first, second = (server.add(b"a", 10, priority=each) for each in (3, -1, -1))
    urgent = server.add(b"b", 10, priority=-100)
    server.finish()
    assert server.ended == [first, urgent, second, late]


def test_an_urgent_long_prompt_passes_its_keys_running_one():
    server = Server()
    slow = server.add(b"a", 4000)
    server.step()
    urgent = server.add(b"a", 4000, priority=-1)
    server.finish()
    assert server.ended == [urgent, slow]


def test_when_the_cache_runs_out_the_least_urgent_of_the_largest_key_waits():
    server = Server(tokens=4 * 96)
    idle, *others = (server.add(b"a", 60, 200, priority=each) for each in (5, 0, 0))
    server.step()
    others.append(server.add(b"b", 60, 200, priority=9))
    while not server.stats.preemptions:
        server.step()
    assert list(server.scheduler.waiting) == [idle] and idle.request.status.place == "waiting"
    assert {job.request.status.place for job in others} == {"running"}


@pytest.mark.parametrize("seed", range(12))
def test_every_request_ends_and_no_key_waits_while_another_runs_two_more(seed):
    rng = random.Random(seed)
    server = Server(slots=rng.choice([1, 3, 8]), tokens=rng.choice([1000, 10**5]))
    for _ in range(60):
        owner = rng.choice([b"a", b"a", b"a", b"b", b"c"])
        server.add(owner, rng.randint(2, CHUNK), rng.randint(1, 200), rng.randint(-1, 1))
        for _ in range(rng.randrange(8)):
            server.step()
        server.scheduler.schedule(lambda *_: CHUNK)
        if server.scheduler.cache.pools[FULL].size > 1000:
            held = Counter(job.request.owner for job in server.scheduler.running)
            waiting = server.scheduler.waiting
            assert all(max(held.values()) <= held[job.request.owner] + 1 for job in waiting)
    server.finish()
    assert len(server.ended) == 60 and server.scheduler.cache.usage == 0
    assert server.stats.preemptions < 3 * 60
