"""The replay of recorded conversations, on made-up ones."""

import random

import pytest

from benchmarks.speculation.recorded import Recording, Turn
from benchmarks.speculation.replay import MACHINES, speed_up


def recording(name, seed):
    """Its words are as unevenly common as a language's, and follow no pattern."""
    words = random.Random(seed).choices(range(5000), [1 / (1 + n) for n in range(5000)], k=700)
    return Recording(name, [Turn(words[:100], words[100:])])


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("at_once", [1, 4])
def test_the_planner_does_not_lose_on_text_that_it_cannot_foresee(machine, at_once):
    batch = [recording(f"agent-model-{seed}", seed) for seed in range(4)]
    assert speed_up(MACHINES[machine], [batch], at_once)[0] >= 0.99


@pytest.mark.parametrize(("second", "gains"), [("one-model-b", True), ("other-model-a", False)])
def test_only_the_conversations_of_one_agent_and_model_share_their_replies(second, gains):
    twins = [recording("one-model-a", 0), recording(second, 0)]
    assert (speed_up(MACHINES["Granite"], [twins])[0] > 1.3) == gains
