"""Speculation against plain decoding, with half the experts on disk. The engines take turns."""

import json
import tempfile
from pathlib import Path

from speculation import SAMPLING, race, rates, started
from support.harness import print_table
from support.laguna_files import write_random_drafter
from support.workloads import WORKLOADS


def rows(bench, model, scratch):
    folder, half = bench.folder(model), int(bench.weights(model).all_expert_bytes // 2)
    config = json.loads((folder / "config.json").read_text())
    drafter = write_random_drafter(Path(scratch, model), config, layers=1, variant="generic")
    policies = {"ngram": {}, "and a random drafter": {"model": str(drafter)}}
    options = {"model": str(folder), "expert_memory_bytes": half, "threads": bench.threads}
    # The slice's random weights make nothing of any text.
    workloads = WORKLOADS if model == "granite" else {"any": WORKLOADS["edits"][:2]}
    with started(policies, kv_cache_memory_bytes=2**28, **options) as engines:
        for name, prompts in workloads.items():
            rate = rates([race(engines, [each], SAMPLING["greedy"], 0) for each in prompts])
            ratios = (f"{rate[policy] / rate['plain']:.2f}" for policy in policies)
            yield model, name, f"{rate['plain']:.1f}", *ratios


def tables(bench):
    with tempfile.TemporaryDirectory() as scratch:
        print_table(
            "Speculation with half the experts in memory, times plain decoding",
            [
                "Model",
                "Workload",
                "Plain, tokens a second",
                "N-gram drafting",
                "With a random drafter",
            ],
            (row for model in bench.models for row in rows(bench, model, scratch)),
        )
