"""The memory's bandwidth, by code that is not ours: NumPy's vector maximum over a gibibyte."""

from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

from benchmarks.timing import timed


class MemoryProbe:
    def __init__(self, threads):
        self._parts = np.array_split(np.ones(2**28, np.int32), threads)
        self._pool = ThreadPoolExecutor(threads)

    def bytes_per_second(self):
        seconds = [timed(lambda: list(self._pool.map(np.max, self._parts))) for _ in range(3)]
        return 2**30 / median(seconds)
