"""Where a recurrent model's requests can resume."""

import pytest

from leadout.backends.paging import FULL, PAGE_TOKENS, STATE
from leadout.engine.interface import Reasoning, Tag
from support.page_model import Server, group_of

SYSTEM, TASK = 3000, 500


def near(hit, place):
    return place - 3 * PAGE_TOKENS < hit <= place


@pytest.fixture(params=[{}, {group_of(256): 400}], ids=["alone", "with a drafter's window"])
def server(request):
    return Server({FULL: 4000, STATE: 6} | request.param)


def first_turn(server, system=None):
    prompt = (system or server.text(SYSTEM)) + server.text(TASK)
    return prompt, {"branch_points": [SYSTEM, len(prompt) - 5]}


def test_a_turn_resumes_after_the_last_reply_or_without_it(server):
    (prompt, points), reply = first_turn(server), server.text(900)
    assert server.ask(prompt, reply, **points) == 0
    assert near(server.ask(prompt + reply + server.text(50)), len(prompt + reply))
    assert near(server.ask(prompt[:-5] + server.text(200)), len(prompt) - 5)


def test_a_new_conversation_resumes_after_the_system_prompt(server):
    prompt, points = first_turn(server)
    for _ in range(12):
        points["branch_points"][-1] = len(prompt) - 5
        server.turn(prompt, **points)
    other, points = first_turn(server, prompt[:SYSTEM])
    assert near(server.ask(other, **points), SYSTEM)


@pytest.mark.parametrize("task", [TASK, 4 * PAGE_TOKENS + 14])
def test_a_template_may_drop_the_reasoning_of_a_long_turn(server, task):
    """The first history ends a little after the user's message, perhaps in another page."""
    history = server.text(SYSTEM + task)
    server.turn(history, branch_points=[SYSTEM, len(history) - 5])
    turn_start = SYSTEM + task - 8
    for _ in range(20):
        assert server.turn(history, branch_points=[SYSTEM, turn_start, len(history) - 5])
    assert near(server.ask(history[: turn_start + 3] + server.text(900)), turn_start + 3)


def test_a_call_that_comes_back_changed_costs_no_reasoning(server):
    (prompt, points), reply = first_turn(server), server.text(2000)
    tags = {"start": Tag("<think>", None), "end": Tag("</think>", reply[1500])}
    reasoning = Reasoning(is_open=True, hand_over=[], closing=[], **tags)
    server.ask(prompt, reply, reasoning=reasoning, **points)
    assert near(server.ask(prompt + reply[:1510] + server.text(600)), len(prompt) + 1510)


def test_a_third_prompt_resumes_where_two_parted(server):
    document = server.text(5000)
    hits = [server.ask(document + server.text(300)) for _ in range(3)]
    assert hits[:2] == [0, 0] and near(hits[2], 5000)


def test_snapshots_outlast_a_restart(tmp_path):
    server = Server({FULL: 4000, STATE: 6}, tmp_path)
    (prompt, points), reply = first_turn(server), server.text(300)
    server.ask(prompt, reply, **points)
    for shared in (prompt + reply, prompt[:-5], prompt[:SYSTEM]):
        server.restart()
        assert near(server.ask(shared + server.text(99)), len(shared))
    server.cache.shut_down()


def test_the_least_cache_still_resumes_each_turn():
    server = Server({FULL: 4000, STATE: 2})
    history, points = first_turn(server)
    server.turn(history, **points)
    assert server.hit_share([history] * 10) > 0.95
