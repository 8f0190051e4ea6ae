"""Plain decoding, fixed depths and the planner, side by side on real Granite in NVFP4.

This machine's speed drifts by more than the differences that matter. So the engines take turns a
few rounds at a time on the same request, and each is charged for its own turns alone. Even two
plain engines then differ by a few percent, so each run loads its own and a figure is their median.
"""

import statistics
import tempfile
from pathlib import Path

from benchmarks.models import random_drafter
from benchmarks.speculation.race import race, rates, started, summary
from benchmarks.tables import count, parse_with_tables, print_table
from benchmarks.workloads import SAMPLING, WORKLOADS
from support.harness import granite_folder

DEPTHS = (1, 2, 3, 7, 15)


def depth_rows():
    fixed = {d: {"method": "ngram", "adaptive": False, "num_speculative_tokens": d} for d in DEPTHS}
    with started({**fixed, "planner": {}}) as models:
        for label, sampling in SAMPLING.items():
            races = {
                workload: [race(models, [prompt], sampling, seed=0) for prompt in prompts]
                for workload, prompts in WORKLOADS.items()
            }
            races["mix"] = [each for group in races.values() for each in group]
            for workload, group in races.items():
                rate = rates(group)
                best = max(rate[depth] for depth in DEPTHS)
                ratios = (rate[name] / rate["plain"] for name in (*DEPTHS, "planner"))
                yield (label, workload), (rate["plain"], *ratios, rate["planner"] / best)


def drafter_rows():
    with tempfile.TemporaryDirectory() as scratch:
        drafter = random_drafter(Path(scratch, "drafter"), granite_folder(), layers=5)
        with started({"planner": {"model": drafter}}) as models:
            # Prose, where copying cannot hide the drafter's cost.
            prompts = [(prompt, seed) for seed in range(2) for prompt in WORKLOADS["prose"]]
            for label, sampling in SAMPLING.items():
                races = [race(models, [prompt], sampling, seed) for prompt, seed in prompts]
                yield (label,), summary(races)


def batch_rows():
    batches = {
        "one of each workload": list(zip(*WORKLOADS.values(), strict=True)),
        "edits": [[*WORKLOADS["edits"], WORKLOADS["edits"][0].replace("funds", "total")]],
        "prose and new code": [WORKLOADS["prose"][:2] + WORKLOADS["new code"][:2]],
    }
    with started({"planner": {}}) as models:
        for label, sampling in SAMPLING.items():
            for name, groups in batches.items():
                races = [race(models, group, sampling, seed=1) for group in groups]
                yield (label, name), summary(races)


def over_runs(rows, runs):
    """A row's figures are a rate and then ratios. The last two, the planner's, get their range."""
    results = [dict(rows()) for _ in range(runs)]
    for labels in results[0]:
        rate, *ratios = zip(*(result[labels] for result in results), strict=True)
        cells = [f"{statistics.median(ratio):.2f}" for ratio in ratios]
        for last in (-2, -1):
            cells[last] += f" ({min(ratios[last]):.2f} to {max(ratios[last]):.2f})"
        yield *labels, f"{statistics.median(rate):.1f}", *cells


def main(parser, words):
    parser.add_argument("--runs", type=count, default=5, help="each takes about ten minutes")
    by_depth = ["Plain tok/s", *(f"Depth {d}" for d in DEPTHS), "Planner", "Planner / best depth"]
    columns = ["Plain tok/s", "Planner, overall", "Planner, median"]
    tables = {
        "depths": ("N-gram drafting", ["Workload", *by_depth], depth_rows),
        "drafter": ("With a random five-layer DFlash drafter", columns, drafter_rows),
        "batch": ("Four requests at once", ["Requests", *columns], batch_rows),
    }
    options = parse_with_tables(parser, words, tables)
    for title, header, rows in map(tables.get, options.tables):
        print_table(f"{title}, times plain", ["Sampling", *header], over_runs(rows, options.runs))
