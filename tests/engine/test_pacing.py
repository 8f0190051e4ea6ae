"""The pacer on simulated machines, and its place in a real engine."""

from contextlib import closing
from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from leadout.engine import pacing
from leadout.engine.pacing import Chunk, Pacer
from support import tiny
from support.engines import ask, request, start


class Machine(NamedTuple):
    rows_per_second: float
    # The position at which attention doubles a row's cost.
    doubling: int = 57_000
    round_seconds: float = 0

    def seconds(self, position, rows):
        cost = 1 + (position + rows / 2) / self.doubling
        return self.round_seconds + rows * cost / self.rows_per_second

    def prefill(self, pacer, position, chunks, beside_streams=False):
        """Each chunk's position, rows and seconds."""
        done = []
        for _ in range(chunks):
            rows = pacer.rows(position, beside_streams)
            done.append((position, rows, self.seconds(position, rows)))
            pacer.observe([Chunk(position, rows)], done[-1][2])
            position += rows
        return done


MACHINES = st.builds(Machine, st.floats(20, 50_000), st.integers(8192, 500_000), st.just(0))
PROMPTS = st.lists(st.tuples(st.integers(0, 2**20), st.integers(1, 6), st.booleans()), max_size=8)


@given(MACHINES, PROMPTS, st.sampled_from([16, 512, 2048, 8192]))
def test_wherever_a_prompt_resumes_no_chunk_is_late_or_needlessly_short(machine, prompts, most):
    pacer = Pacer(most)
    for first, chunks, beside_streams in prompts:
        allowed = 0.25 if beside_streams else 2
        done = machine.prefill(pacer, first, chunks, beside_streams)
        for index, (position, rows, seconds) in enumerate(done):
            assert min(32, most) <= rows <= most
            is_least = rows <= Pacer(most).rows(position, beside_streams)
            assert is_least or machine.seconds(position, rows - 1) <= allowed
            assert index == 0 or rows == most or seconds >= 0.5 * allowed


@given(MACHINES, PROMPTS, st.integers(0, 2**20))
def test_one_chunk_tells_that_the_machine_has_slowed(machine, prompts, first):
    pacer = Pacer(8192)
    for prompt in prompts:
        machine.prefill(pacer, *prompt)
    slowed = machine._replace(rows_per_second=machine.rows_per_second / 5)
    position, rows, _ = slowed.prefill(pacer, first, 2)[1]
    assert rows <= Pacer(8192).rows(position, False) or slowed.seconds(position, rows - 1) <= 2


def test_a_fast_gpu_reaches_full_chunks_at_once_and_keeps_them_for_the_next_prompt():
    pacer, gpu = Pacer(8192), Machine(10_000, round_seconds=0.03)
    assert [rows for _, rows, _ in gpu.prefill(pacer, 0, 6)] == [512] + [8192] * 5
    assert gpu.prefill(pacer, 250_000, 5)[-1][1] < 4000
    assert pacer.rows(0, False) == 8192


def test_short_prompts_leave_what_is_known_of_a_long_context():
    pacer, mac = Pacer(2048), Machine(800, round_seconds=0.1)
    first, *_, last = mac.prefill(pacer, 250_000, 4)
    assert first[2] < 1 and 1.8 < last[2] < 2.01
    for _ in range(50):
        mac.prefill(pacer, 0, 1)
    assert 1.8 < mac.prefill(pacer, 250_000, 1)[0][2] < 2.01


def test_streams_wait_for_ten_of_their_rounds():
    pacer = Pacer(8192)
    assert (pacer.rows(0, False), pacer.rows(0, True)) == (512, 32)
    pacer.observe([Chunk(0, 512)], 0.5)
    assert pacer.rows(0, True) == 256
    pacer.observe([], 0.05)
    assert pacer.rows(0, True) == 512


def test_chunks_that_move_experts_stay_long():
    pacer = Pacer(4096, moves_experts=True)
    pacer.observe([Chunk(0, 4096)], 80)
    assert (pacer.rows(200_000, False), pacer.rows(200_000, True)) == (4096, 512)


def test_an_engine_sizes_the_first_chunk_after_a_cached_prefix_by_its_position(
    tiny_model, monkeypatch
):
    seen, prompt = [], tiny.random_tokens(1300)
    monkeypatch.setattr(pacing, "_LEAST_ROWS_POSITION", 128)
    monkeypatch.setattr(Pacer, "observe", lambda _, chunks, seconds: seen.extend(chunks))
    with closing(start(tiny_model())) as engine:
        ask(engine, request(prompt[:1025], max_tokens=1))
        assert seen[:2] == [(0, 512), (512, 128)]
        seen.clear()
        ask(engine, request(prompt, max_tokens=1))
    assert seen[0] == (1024, 64)
