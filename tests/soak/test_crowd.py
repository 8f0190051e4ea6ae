import pytest

from tests.soak.crowd import soak

RECURRENT_CACHE_BYTES = 1_750_000
# At a fixed depth its head drafts in every round, whether or not that pays.
RECURRENT_FLAGS = [
    f"--kv-cache-memory-bytes={RECURRENT_CACHE_BYTES}",
    '--speculative-config={"method": "mtp", "adaptive": false, "num_speculative_tokens": 3}',
]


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


def test_a_short_soak_of_a_recurrent_model_finds_no_fault(trained_mtp):
    report = soak(trained_mtp[0], requests=120, clients=24, seed=1, flags=RECURRENT_FLAGS)
    assert report.faults == []
    assert report.outcomes["equal to solo"] > 30 and report.cached_tokens


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_long_soak_of_a_recurrent_model_finds_no_fault(trained_mtp, ranks):
    flags = [*RECURRENT_FLAGS, f"--tensor-parallel-size={ranks}"]
    flags.append(f"--kv-cache-memory-bytes={RECURRENT_CACHE_BYTES // ranks}")
    report = soak(trained_mtp[0], requests=1500 // ranks, clients=32, seed=0, flags=flags, kills=6)
    print(report)
    assert report.faults == []
    assert report.preemptions, "send more requests, or make the cache smaller"
