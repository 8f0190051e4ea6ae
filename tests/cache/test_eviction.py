"""Agents in front of the real scheduler and cache, with no model behind them."""

import random

import pytest

from leadout.backends.paging import FULL, PAGE_TOKENS
from leadout.cache.eviction import EvictionPolicy
from support.page_model import CHUNK, REPLY, RESULT, FakeJob, Server, group_of


def holding(tokens, window=None):
    return Server({FULL: tokens // PAGE_TOKENS} | ({group_of(window): 96 * 18} if window else {}))


@pytest.fixture(params=[None, 512], ids=["full layers", "window layers too"])
def server(request):
    return lambda tokens: holding(tokens, request.param)


def agents(served, count=16, length=6000, system=()):
    histories = [[*system, *served.text(length)] for _ in range(count)]
    served.hit_share(histories)
    return histories


def test_agents_that_fit_are_cached(server):
    served = server(16 * 7000)
    assert served.hit_share(agents(served) * 5) > 0.95
    assert served.stats.prefix_evicted_tokens == 0


@pytest.mark.parametrize("order", ["in turn", "at random"])
def test_agents_that_need_a_quarter_more_still_mostly_hit(server, order, caplog):
    served = server(int(16 * 6100 / 1.25))
    turns = agents(served) * 6
    if order == "at random":
        random.Random(0).shuffle(turns)
    assert served.hit_share(turns) > 0.6
    missed = served.stats.prompt_tokens - served.stats.prefix_hit_tokens
    new = 16 * 6000 + len(turns) * (REPLY + RESULT + PAGE_TOKENS)
    assert missed - new <= served.stats.prefix_evicted_tokens <= missed - 16 * 6000
    assert caplog.text.count("set --kv-cache-dir") == 1


def test_a_system_prompt_outlasts_the_conversations_under_it(server):
    served = server(int((4096 + 16 * 2200) / 1.25))
    histories = agents(served, length=2000, system=served.text(4096))
    assert min(map(served.turn, histories * 3)) >= 4096


@pytest.mark.parametrize(("count", "length"), [(1, 29_000), (100, 3000)])
def test_prompts_that_never_come_back_flush_no_live_conversation(server, count, length):
    served = server(40_000)
    [live] = agents(served, 1, 10_000)
    served.turn(live)
    served.turn(served.text(20_000))
    for _ in range(count):
        served.turn(served.text(length))
    assert served.hit_share([live]) > 0.95


def test_ended_conversations_give_way_to_new_ones(server):
    served = server(16 * 7500)
    served.hit_share(agents(served) * 3)
    new = agents(served)
    served.hit_share(new * 3)
    assert served.hit_share(new * 2) > 0.95


def teams(served):
    for _ in range(8):
        served.hit_share([served.text(4000) for _ in range(4)] * 4)


def subagents(served):
    main = served.text(12_000)
    for _ in range(8):
        served.hit_share([main, main, *[served.text(3000) for _ in range(3)] * 4])


def compactions(served):
    histories = [served.text(2000 * length) for length in (1, 2, 3)]
    for turn in range(120):
        served.turn(history := histories[turn % 3])
        history[:] = served.text(2000) if len(history) > 7000 else history + served.text(1000)


def documents(served):
    for _ in range(10):
        for document in [served.text(5000) for _ in range(2)] * 4:
            served.turn(document + served.text(200))


@pytest.mark.parametrize("workload", [teams, subagents, compactions, documents])
def test_it_stays_near_plain_lru_where_that_is_best(workload, monkeypatch):
    workload(ours := holding(30_000))
    monkeypatch.setattr(EvictionPolicy, "victims", lambda policy, visits: visits)
    workload(plain := holding(30_000))
    assert ours.stats.prefix_hit_tokens > 0.85 * plain.stats.prefix_hit_tokens


def test_a_waiting_prompt_is_looked_up_again_only_when_that_could_admit_it(monkeypatch):
    served, looked_up = holding(200_000), []
    scheduler, document = served.scheduler, served.text(40_000)
    find = scheduler.cache.find_prefix
    monkeypatch.setattr(scheduler.cache, "find_prefix", lambda at: looked_up.append(at) or find(at))
    prompts = document, served.text(40_000), document[:10_000] + served.text(50)
    first, other, sharing = jobs = [FakeJob(prompt, 50_000) for prompt in prompts]
    for job in jobs:
        scheduler.add(job)
    while first.computed < 30_000:
        for job, rows in scheduler.schedule(lambda *_: CHUNK).prefilling:
            scheduler.advance(job, job.computed + rows)
    assert sharing.cached_tokens > 7000 and other.cached_tokens is None
    assert len(looked_up) == 4


def test_a_conversation_ends_after_a_long_silence():
    now = [0.0]
    policy = EvictionPolicy(lambda: now[0])
    old = policy.arrive(policy.arrive(None))
    assert list(policy.victims([old, new := policy.arrive(None)])) == [new, old]
    now[0] = 3600
    assert list(policy.victims([old, new := policy.arrive(None)])) == [old, new]
