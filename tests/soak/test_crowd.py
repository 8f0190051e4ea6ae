import pytest

from tests.soak.crowd import soak


def test_a_short_soak_finds_no_fault(tiny_model):
    report = soak(tiny_model(), requests=120, clients=24, seed=0)
    assert report.faults == []
    assert report.outcomes["equal to solo"] > 40


@pytest.mark.soak
def test_a_long_soak_with_preemption_kills_and_a_damaged_disk_finds_no_fault(tiny_model):
    report = soak(tiny_model(), requests=2000, clients=32, seed=0, kills=12)
    print(report)
    assert report.faults == []
    assert report.preemptions, "send more requests, or make the cache smaller"
