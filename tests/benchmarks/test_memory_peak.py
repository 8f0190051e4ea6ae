import shutil
import sys

import pytest

from benchmarks import memory_peak
from leadout.config.caches import DRAFT_MEMORY_BYTES, TOKEN_CACHE_BYTES
from leadout.config.replies import REPLY_PLANNED_BYTES
from support import laguna_files


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_full_width_slice_is_served_in_the_memory_that_was_planned(tmp_path):
    folder = laguna_files.write_slice(tmp_path / "slice")
    flags = ["--max-model-len", "640", "--kv-cache-memory-bytes", "9M"]
    try:
        planned, measured = memory_peak.measure(folder, flags)
    finally:
        shutil.rmtree(folder)  # five gigabytes
    # Its few short requests leave these nearly empty.
    planned -= REPLY_PLANNED_BYTES + TOKEN_CACHE_BYTES + DRAFT_MEMORY_BYTES
    assert measured <= planned <= 1.05 * measured
