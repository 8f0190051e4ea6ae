"""Plain decoding, fixed depths and the planner, side by side on real Granite in NVFP4.

python benchmarks/speculation.py [depths] [drafter] [batch] [--runs N]

This machine's speed drifts by more than the differences that matter. So the engines take turns a
few rounds at a time on the same request, and each is charged for its own turns alone. Even two
plain engines then differ by a few percent, so each run loads its own and a figure is their median.
"""

import argparse
import json
import queue
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from leadout.chat.template import ChatTemplate
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.engine.interface import Request
from leadout.loader.load import load_engine
from leadout.sampling.params import SamplingParams
from support.harness import granite_folder, print_table
from support.laguna_files import write_random_drafter
from support.workloads import WORKLOADS

DEPTHS = (1, 2, 3, 7, 15)
SAMPLING = {"greedy": {"temperature": 0}, "0.7, top-p 0.95": {"temperature": 0.7, "top_p": 0.95}}
MAX_TOKENS = 160
TURN_TOKENS = 16
# Long enough for the last engine's workers to stop spinning.
HANDOVER_SECONDS = 0.004


@contextmanager
def started(speculative, **options):
    """A plain engine, and one for each of the named settings."""
    common = {"model": str(granite_folder()), "quantization": "nvfp4", "max_model_len": 2048}
    common |= options
    with ExitStack() as stack:
        engines = {}
        for name, settings in {"plain": {"method": "none"}, **speculative}.items():
            own = EngineOptions(**common, speculative=SpeculativeConfig(**settings))
            engines[name] = stack.enter_context(closing(load_engine(own)))
        yield engines


class Racer:
    """Some requests on one engine, whose thread waits in their listener between turns."""

    def __init__(self, engine, requests):
        self.outputs = [[] for _ in requests]
        self.seconds = 0.0
        self.finished = 0
        self._goal = 0
        self._resume, self._paused = threading.Semaphore(0), queue.SimpleQueue()
        self._untimed = 0
        for output, request in zip(self.outputs, requests, strict=True):
            engine.submit(request, lambda update, output=output: self._hear(output, update))
        self._paused.get(timeout=600)
        self._untimed = self.tokens

    @property
    def tokens(self):
        """Those after the prefills."""
        return sum(map(len, self.outputs)) - self._untimed

    @property
    def done(self):
        return self.finished == len(self.outputs)

    def run_until(self, tokens):
        if not self.done and self.tokens < tokens:
            time.sleep(HANDOVER_SECONDS)
            self._goal, resumed = tokens, time.perf_counter()
            self._resume.release()
            self.seconds += self._paused.get(timeout=600) - resumed

    def _hear(self, output, update):
        output += [token.id for token in update.tokens]
        self.finished += update.finish is not None
        if self.done or (all(self.outputs) and self.tokens >= self._goal):
            self._paused.put(time.perf_counter())
            if not self.done:
                self._resume.acquire()


def race(engines, prompts, sampling, seed):
    """By engine, the tokens and the seconds of decoding `prompts` at once."""
    info = engines["plain"].info
    template = ChatTemplate.load(info.folder)
    params = SamplingParams(max_tokens=MAX_TOKENS, seed=seed, **sampling)
    texts = [template.render([{"role": "user", "content": prompt}]) for prompt in prompts]
    requests = [
        Request(prompt=info.tokenizer.encode(text, add_special_tokens=False), params=params)
        for text in texts
    ]
    racers = {name: Racer(engine, requests) for name, engine in engines.items()}
    goal = 0
    while not all(racer.done for racer in racers.values()):
        goal += TURN_TOKENS
        for racer in racers.values():
            racer.run_until(goal)
    assert all(racer.outputs == racers["plain"].outputs for racer in racers.values())
    return {name: (racer.tokens, racer.seconds) for name, racer in racers.items()}


def rates(races):
    return {
        name: sum(race[name][0] for race in races) / sum(race[name][1] for race in races)
        for name in races[0]
    }


def depth_rows():
    fixed = {d: {"method": "ngram", "adaptive": False, "num_speculative_tokens": d} for d in DEPTHS}
    with started({**fixed, "planner": {}}) as engines:
        for label, sampling in SAMPLING.items():
            races = {
                workload: [race(engines, [prompt], sampling, seed=0) for prompt in prompts]
                for workload, prompts in WORKLOADS.items()
            }
            races["mix"] = [each for group in races.values() for each in group]
            for workload, group in races.items():
                rate = rates(group)
                best = max(rate[depth] for depth in DEPTHS)
                ratios = (rate[name] / rate["plain"] for name in (*DEPTHS, "planner"))
                yield (label, workload), (rate["plain"], *ratios, rate["planner"] / best)


def drafter_rows():
    config = json.loads((granite_folder() / "config.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_random_drafter(Path(scratch, "drafter"), config, layers=5, variant="generic")
        with started({"planner": {"model": str(folder)}}) as engines:
            # Prose, where copying cannot hide the drafter's cost.
            prompts = [(prompt, seed) for seed in range(2) for prompt in WORKLOADS["prose"]]
            for label, sampling in SAMPLING.items():
                races = [race(engines, [prompt], sampling, seed) for prompt, seed in prompts]
                yield (label,), summary(races)


def batch_rows():
    batches = {
        "one of each workload": list(zip(*WORKLOADS.values(), strict=True)),
        "edits": [[*WORKLOADS["edits"], WORKLOADS["edits"][0].replace("funds", "total")]],
        "prose and new code": [WORKLOADS["prose"][:2] + WORKLOADS["new code"][:2]],
    }
    with started({"planner": {}}) as engines:
        for label, sampling in SAMPLING.items():
            for name, groups in batches.items():
                races = [race(engines, group, sampling, seed=1) for group in groups]
                yield (label, name), summary(races)


def summary(races):
    """Plain tokens a second, and the planner's multiple of that: overall, and in the median."""
    rate, each = rates(races), [rates([one]) for one in races]
    median = statistics.median(one["planner"] / one["plain"] for one in each)
    return rate["plain"], rate["planner"] / rate["plain"], median


def over_runs(rows, runs):
    """A row's figures are a rate and then ratios. The last two, the planner's, get their range."""
    results = [dict(rows()) for _ in range(runs)]
    for labels in results[0]:
        rate, *ratios = zip(*(result[labels] for result in results), strict=True)
        cells = [f"{statistics.median(ratio):.2f}" for ratio in ratios]
        for last in (-2, -1):
            cells[last] += f" ({min(ratios[last]):.2f} to {max(ratios[last]):.2f})"
        yield *labels, f"{statistics.median(rate):.1f}", *cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="depths, drafter or batch; all by default")
    parser.add_argument("--runs", type=int, default=5, help="each takes about ten minutes")
    arguments = parser.parse_args()
    by_depth = ["Plain tok/s", *(f"Depth {d}" for d in DEPTHS), "Planner", "Planner / best depth"]
    columns = ["Plain tok/s", "Planner, overall", "Planner, median"]
    tables = {
        "depths": ("N-gram drafting", ["Workload", *by_depth], depth_rows),
        "drafter": ("With a random five-layer DFlash drafter", columns, drafter_rows),
        "batch": ("Four requests at once", ["Requests", *columns], batch_rows),
    }
    if arguments.runs < 1 or not tables.keys() >= set(arguments.tables):
        parser.error(f"the tables are {', '.join(tables)}, and --runs is at least 1")
    for title, header, rows in (tables[name] for name in arguments.tables or tables):
        print_table(f"{title}, times plain", ["Sampling", *header], over_runs(rows, arguments.runs))


if __name__ == "__main__":
    main()
