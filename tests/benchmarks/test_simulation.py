"""The planner on the simulated clock of the `simulation` benchmark."""

from functools import partial

import pytest

from benchmarks.speculation import simulation


def test_the_simulated_planner_matches_the_best_depth_and_wins_the_mix():
    results = simulation.results(length=3000)
    for planned, fixed in results.values():
        assert planned >= 0.95 * max(fixed)
    assert results["mix"][0] > max(results["mix"][1])


@pytest.mark.parametrize("kind", simulation.KINDS)
def test_stalled_passes_do_not_mislead_the_planner(kind):
    assert min(simulation.share_kept_under_stalls(kind, seed) for seed in range(1, 21)) >= 0.95


@pytest.mark.parametrize("seed", range(6))
def test_a_drafter_that_does_not_pay_is_paused_and_taken_up_again(monkeypatch, seed):
    monkeypatch.setitem(simulation.KINDS, "broken", 0.01)
    broken, sound = [("broken", 2000)], [("structured", 4000)]
    rate = partial(simulation.tokens_per_second, seed=seed)
    assert rate(broken, None) >= 0.97 * rate(broken, 0)
    apart = 2000 / rate(broken, None) + 4000 / rate(sound, None)
    assert 6000 / rate(broken + sound, None) < 1.05 * apart
