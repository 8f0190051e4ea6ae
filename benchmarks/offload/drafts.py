"""N-gram drafting against plain decoding, with half of Granite's experts on disk."""

from benchmarks.internals import Weights
from benchmarks.speculation.race import race, rates, started
from benchmarks.tables import print_table
from benchmarks.workloads import SAMPLING, WORKLOADS


def rows(bench):
    half = Weights(bench.folder("granite")).all_expert_bytes // 2
    options = {"expert_memory_bytes": half, "kv_cache_memory_bytes": 2**28}
    with started({"ngram": {}}, threads=bench.threads, **options) as models:
        for name, prompts in WORKLOADS.items():
            rate = rates([race(models, [each], SAMPLING["greedy"], 0) for each in prompts])
            yield name, f"{rate['plain']:.1f}", f"{rate['ngram'] / rate['plain']:.2f}"


def table(bench):
    header = ["Workload", "Plain, tokens a second", "ngram, times plain"]
    print_table("Granite with half the experts in memory", header, rows(bench))
