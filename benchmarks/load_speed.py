"""How fast weights load from the page cache, as stored and with the experts converted.

python benchmarks/load_speed.py MODEL
"""

import statistics
import sys
import time

from leadout.models.precision import Conversion, matrices
from support.rig import KERNELS, Rig

ROUNDS = 3

if __name__ == "__main__":
    rates = {None: [], "8bit": [], "nvfp4": []}
    for _ in range(ROUNDS):
        for experts, found in rates.items():
            started = time.perf_counter()
            layout = Rig(sys.argv[1], KERNELS[0], conversion=Conversion(experts)).layout
            seconds = time.perf_counter() - started
            found.append(sum(matrix.nbytes for matrix, _ in matrices(layout)) / seconds)
    for experts, found in rates.items():
        print(f"{experts or 'as stored'}: {statistics.median(found) / 1e9:.2f} GB/s")
