"""A chunk that nobody wants any more stops at the next block."""

import threading
from contextlib import closing

import pytest

from leadout.backends.cpu import _native
from leadout.engine.pacing import Chunk, Pacer
from leadout.errors import OverloadedError
from support import tiny
from support.engines import ask, request, start, submit

ASKED = request(tiny.random_tokens(30), max_tokens=4, seed=0, ignore_eos=True)


@pytest.fixture
def in_mid_pass(monkeypatch):
    """Calls a function after the next pass's first block. Gives whether it then ended."""
    run, ended = _native.run_blocks, []

    def install(action):
        def run_in_halves(runtime, blocks, *rows):
            monkeypatch.setattr(_native, "run_blocks", run)
            assert run(runtime, blocks[:1], *rows)
            action()
            ended.append(run(runtime, blocks[1:], *rows))
            return ended[-1]

        monkeypatch.setattr(_native, "run_blocks", run_in_halves)
        return ended

    return install


@pytest.mark.parametrize("other_prompts", [0, 1])
def test_a_cancelled_chunk_stops_unless_another_request_is_in_it(
    tiny_model, in_mid_pass, other_prompts
):
    prompt = tiny.random_tokens(1, 1) if other_prompts else ASKED.prompt
    with closing(start(tiny_model(), enable_prefix_caching=False)) as engine:
        expected = ask(engine, ASKED).visible
    cancelled = threading.Event()
    with closing(start(tiny_model())) as engine:
        with engine._changed:  # all arrive at once
            cancel = engine.submit(request(prompt * 20), lambda update: None)
            waits = [submit(engine, ASKED) for _ in range(other_prompts)]
            ended = in_mid_pass(
                lambda: (cancel(), waits.append(submit(engine, ASKED)), cancelled.set())
            )
        assert cancelled.wait(60)
        assert [wait().visible for wait in waits] == [expected] * len(waits)
        assert ended == [bool(other_prompts)] and engine.stats().running == 0


def test_closing_does_not_wait_for_a_chunk(tiny_model, in_mid_pass):
    engine = start(tiny_model())
    ended = in_mid_pass(engine.close)
    with pytest.raises(OverloadedError, match="shut down before the reply ended"):
        ask(engine, ASKED)
    engine.close()
    assert ended == [False]


def test_a_client_that_always_times_out_gets_further():
    pacer, position, patience = Pacer(8192, moves_experts=True), 0, 1500
    for _ in range(8):
        if (rows := pacer.rows(position, False)) > patience:
            pacer.give_up([Chunk(position, rows)])
        else:
            pacer.observe([Chunk(position, rows)], 30.0)
            position += rows
    assert position == 2048 and pacer.rows(position, False) == 8192
