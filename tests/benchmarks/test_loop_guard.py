from contextlib import closing

import pytest

from benchmarks import loop_guard as benchmark
from support import engines


@pytest.mark.real_model
def test_a_real_models_greedy_loop_is_found():
    with closing(engines.start(benchmark.SMOLLM, kv_cache_memory_bytes=2**27)) as engine:
        stream = benchmark.greedy(engine, "Write a song with many verses about a train.", 900)
        with closing(stream):
            event = next((t.event for update in stream for t in update.tokens if t.event), None)
    assert event is not None
    assert (event.where, event.action) == ("answer", "reported")
