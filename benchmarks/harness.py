"""What the benchmarks share: the model, real text, timing, and this machine's limits."""

import inspect
import platform
import statistics
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from leadout.checkpoints.source import fetch_weights, locate
from leadout.engine.blocking import updates
from leadout.engine.interface import Request
from leadout.sampling.params import SamplingParams

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORK_FOLDER = Path("build/benchmarks")


def granite_folder():
    source = locate(GRANITE)
    fetch_weights(source)
    return source.folder


def prose():
    """Chapters of the language reference that ships with Python."""
    return "\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types"))


def code():
    return inspect.getsource(textwrap) + inspect.getsource(statistics)


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def generate(engine, prompt, count):
    """Greedy, from a cold cache: the tokens, the seconds to the first, and those after it."""
    params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
    return run(engine, Request(prompt=prompt, params=params, reuse_cached_prefix=False))


def run(engine, request):
    tokens, times = [], [time.perf_counter()]
    for update in updates(engine, request):
        tokens += [token.id for token in update.tokens]
        times.append(time.perf_counter())
    return tokens, times[1] - times[0], times[-1] - times[1]


class MemoryProbe:
    """Read bandwidth by code that is not ours: NumPy's vector maximum over a gibibyte."""

    def __init__(self, threads):
        self._parts = np.array_split(np.ones(2**28, np.int32), threads)
        self._pool = ThreadPoolExecutor(threads)

    def bytes_per_second(self):
        seconds = [timed(lambda: list(self._pool.map(np.max, self._parts))) for _ in range(3)]
        return 2**30 / statistics.median(seconds)


def median_ratio(ours, theirs):
    """Of samples that were taken in pairs, so that the machine's drift cancels."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def print_table(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
