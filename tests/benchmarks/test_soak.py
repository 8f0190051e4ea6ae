import soak


def test_a_short_soak_finds_no_fault(tiny_model):
    report = soak.soak(tiny_model(), requests=120, clients=24, seed=0)
    assert report.faults == []
    assert report.outcomes["equal to solo"] > 40
