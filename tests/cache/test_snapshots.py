"""Where a prefix can be resumed, with the real scheduler, cache and folder, and no model."""

import random

import pytest

from leadout.backends.paging import FULL, PAGE_TOKENS
from leadout.cache.lease import Lease
from leadout.cache.snapshots import Snapshots
from leadout.engine.interface import Reasoning, Tag
from support.page_model import FakeJob, Server, group_of

WINDOW = group_of(512)
THINK_END = -1
REASONING = Reasoning(
    is_open=True,
    start=Tag("<think>", None),
    end=Tag("</think>", THINK_END),
    hand_over=(),
    closing=(),
)


@pytest.fixture
def server(tmp_path):
    started = []

    def start(snapshots=96, files=0, group=WINDOW):
        pages = {FULL: 10**4, group: snapshots * group.snapshot_pages + 70}
        started.append(Server(pages, tmp_path / str(len(started)) if files else None, files))
        return started[-1]

    yield start
    for each in started:
        each.cache.shut_down()


def resumes_at(served, tokens):
    """Unlike a request, this leaves the cache as it is."""
    return served.cache.find_prefix(Lease([*tokens, -2], (), reuse=True)).tokens


def is_kept(served, tokens):
    return resumes_at(served, tokens) > len(tokens) - PAGE_TOKENS


def chats(served, count, length=600):
    prompts = [served.text(length) for _ in range(count)]
    for prompt in prompts:
        served.ask(prompt)
    return prompts


def files_of(served):
    return len(list(served.folder.glob("leadout-pages/" + "?" * 32)))


@pytest.mark.parametrize("files", [0, 10**4], ids=["in memory", "after a restart"])
@pytest.mark.parametrize("call", [60, 5000])
def test_a_call_that_comes_back_changed_keeps_the_reasoning_before_it(server, files, call):
    served = server(files=files)
    prompt, thought = served.text(250), served.text(3000)
    served.ask(prompt, [*thought, THINK_END, *served.text(call)], reasoning=REASONING)
    if files:
        served.restart()
    assert served.ask([*prompt, *thought[:-1], THINK_END, *served.text(call + 50)]) > 3249 - 128


@pytest.mark.parametrize("window", [2, 512, 2048])
@pytest.mark.parametrize("seed", range(6))
def test_a_difference_anywhere_in_a_reply_costs_in_proportion_to_the_rest(server, window, seed):
    """A window of 2 has snapshots of one page, as a recurrent state has."""
    rng, served = random.Random(seed), server(group=group_of(window))
    prompt, reply = served.text(rng.randrange(40, 5000)), served.text(rng.randrange(200, 12_000))
    served.ask(prompt, reply)
    for rest in (round(len(reply) ** rng.random()) for _ in range(30)):
        same = prompt + reply[:-rest]
        assert len(same) - resumes_at(served, same) <= min(max(128, 2 * rest), 4096)


@pytest.mark.parametrize("seed", range(5))
def test_a_reply_has_few_snapshots_and_none_comes_back_once_it_is_dropped(seed):
    rng, dropped = random.Random(seed), set()
    snapshots = Snapshots(tokens := [0] * rng.randrange(1, 9000), (), THINK_END)
    start = len(tokens)
    while len(tokens) < 40_000:
        tokens += rng.choices([0, THINK_END], [3000, 1], k=rng.randrange(1, 64))
        dropped |= snapshots.follow_reply()
        assert len(snapshots.in_reply) <= 8 + (len(tokens) - start) // 4096
        assert dropped.isdisjoint(snapshots.in_reply)


def test_a_long_reply_keeps_and_writes_few_pages_and_a_long_prompt_fewer(server):
    def window_pages(prompt, reply):
        served = server(files=10**4)
        served.ask(served.text(prompt), served.text(reply))
        on_disk = files_of(served) - (prompt + reply - 1) // PAGE_TOKENS
        assert on_disk == len(served.cache.pools[WINDOW]._by_name)
        return on_disk

    assert window_pages(12_010, 2) == 3 * 16
    assert 3 * 16 < window_pages(20, 12_000) <= 7 * 16


@pytest.mark.parametrize("count", [10, 40])
def test_a_replys_snapshots_take_no_conversations_resume_point(server, count):
    """Of 40 chats, most seem to have ended."""
    served = server(snapshots=count)
    prompts = chats(served, count)
    served.ask(served.text(20), served.text(30_000))
    assert all(is_kept(served, prompt) for prompt in prompts)


@pytest.mark.parametrize("seed", range(4))
def test_in_a_crowded_pool_as_many_turns_resume_as_without_snapshots_in_replies(
    server, seed, monkeypatch
):
    def misses():
        rng, served, count = random.Random(seed), server(snapshots=14), 0
        histories = [served.text(600) for _ in range(8)]
        for history in rng.choices(histories, k=60):
            reply = served.text(rng.choice([20, 700, 2500]))
            count += served.ask(history, reply) < len(history) - 50 - 2 * PAGE_TOKENS
            history += reply + served.text(50)
        return count

    ours = misses()
    monkeypatch.setattr(Snapshots, "follow_reply", lambda snapshots: set())
    assert ours <= misses()


def test_a_replys_snapshots_preempt_nobody(server):
    served = server(snapshots=1)
    texts = [served.text(6000) for _ in range(4)]
    served.serve({FakeJob(text[:20], len(text)): text for text in texts})
    assert served.stats.preemptions == 0 and served.cache.usage == 0


def test_a_replys_snapshots_push_out_what_is_left_over_and_go_first_after_the_next_turn(server):
    served = server(snapshots=20)
    history = served.text(3000)
    for _ in range(150):
        served.turn(history)
    assert served.cache.pools[WINDOW]._unnamed < 16
    reply = served.text(3000)
    served.ask(history, reply)
    served.ask(served.text(600))
    within, left_over = history + reply[:2000], history[:-400]
    assert resumes_at(served, within) > len(history) + 500
    assert is_kept(served, left_over)

    served.ask(history + reply + served.text(50))
    chats(served, 4)
    assert resumes_at(served, within) <= len(history)
    assert is_kept(served, left_over)


def test_a_longer_reply_to_the_same_prompt_leaves_the_shorter_ones_end(server):
    served = server()
    prompt, reply = served.text(100), served.text(8000)
    served.ask(prompt, reply[:1500])
    served.ask(prompt, reply)
    assert is_kept(served, prompt + reply[:1499])


def test_a_system_prompts_snapshot_stays_in_memory_while_a_conversation_goes_on(server):
    served = server(snapshots=12)
    history = (system := served.text(1000)) + served.text(1000)
    for _ in range(200):
        served.turn(history, branch_points=[999, len(history) - 2])
    assert is_kept(served, system)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_full_folder_keeps_the_system_prompt_of_many_chats(server, restarts):
    served = server(files=300)
    system = served.text(1000)
    for _ in range(25):
        served.ask(system + served.text(700), branch_points=[999, 1698])
        if restarts:
            served.restart()
    served.restart()
    assert is_kept(served, system)


@pytest.mark.parametrize("is_marked", [True, False], ids=["a message", "where two prompts parted"])
def test_a_full_folder_keeps_the_snapshots_that_a_conversation_passes(server, is_marked):
    served = server(files=700)
    system = served.text(1000)
    served.ask(system + served.text(700))
    served.restart()
    history = system + served.text(4000)
    for _ in range(15):
        served.turn(history, branch_points=[999, len(history) - 2] if is_marked else ())
        chats(served, 1, 1000)
    served.restart()
    assert is_kept(served, system) and is_kept(served, history[:4096])


def test_a_full_folder_gives_up_a_replys_snapshots_before_older_conversations(server):
    served = server(files=600)
    prompts = chats(served, 6)
    served.ask(prompt := served.text(20), reply := served.text(8000))
    served.restart()
    assert resumes_at(served, prompt + reply[:7000]) > 6000
    while resumes_at(served, prompt + reply[:7000]):
        prompts += chats(served, 1, 100)
    served.restart()
    assert all(is_kept(served, each) for each in [*prompts, prompt + reply[:-1]])


def test_a_replys_snapshot_that_was_resumed_from_stays_in_a_full_folder(server):
    served = server(files=500)
    chats(served, 6)
    served.ask(prompt := served.text(20), reply := served.text(3000))
    served.restart()
    cached = served.ask(prompt + reply[:2100] + served.text(1000))
    served.ask(prompt, reply)
    chats(served, 4)
    served.restart()
    assert resumes_at(served, prompt + reply[:2100]) == cached > 2000
