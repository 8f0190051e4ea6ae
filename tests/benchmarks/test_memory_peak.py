import shutil
import sys

import pytest

from benchmarks import memory_peak
from support import laguna_files


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_full_width_slice_is_served_in_the_memory_that_was_planned(tmp_path):
    folder = laguna_files.write_slice(tmp_path / "slice")
    flags = ["--max-model-len", "640", "--kv-cache-memory-bytes", "9M"]
    try:
        planned, measured = memory_peak.measure(folder, flags)
    finally:
        shutil.rmtree(folder)  # five gigabytes
    assert measured <= planned <= 1.05 * measured
