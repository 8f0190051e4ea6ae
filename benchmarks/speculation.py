"""Plain decoding, fixed depths and the planner, side by side on real Granite in NVFP4.

python benchmarks/speculation.py [depths] [drafter] [batch]

This machine's speed drifts by more than the differences that matter. So the engines take turns a
few rounds at a time on the same request, and each is charged for its own turns alone.
"""

import argparse
import json
import queue
import statistics
import tempfile
import threading
import time
from pathlib import Path

from harness import granite_folder, print_table
from laguna_files import write_random_drafter
from leadout.chat.template import ChatTemplate
from leadout.engine.interface import Request
from leadout.engine.loading import load_engine
from leadout.engine.options import EngineOptions
from leadout.sampling.params import SamplingParams
from leadout.speculation.config import SpeculativeConfig
from workloads import WORKLOADS

DEPTHS = (1, 2, 3, 7, 15)
SAMPLING = {"greedy": {"temperature": 0}, "0.7, top-p 0.95": {"temperature": 0.7, "top_p": 0.95}}
MAX_TOKENS = 160
TURN_TOKENS = 16
# Long enough for the last engine's workers to stop spinning.
HANDOVER_SECONDS = 0.004


def start(**speculative):
    config = SpeculativeConfig(**speculative)
    folder = str(granite_folder())
    return load_engine(
        EngineOptions(model=folder, quantization="nvfp4", max_model_len=2048, speculative=config)
    )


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
            self._goal, started = tokens, time.perf_counter()
            self._resume.release()
            self.seconds += self._paused.get(timeout=600) - started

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


def depth_rows(plain, planner):
    fixed = {d: start(method="ngram", adaptive=False, num_speculative_tokens=d) for d in DEPTHS}
    engines = {"plain": plain, **fixed, "planner": planner}
    for label, sampling in SAMPLING.items():
        races = {
            workload: [race(engines, [prompt], sampling, seed=0) for prompt in prompts]
            for workload, prompts in WORKLOADS.items()
        }
        races["mix"] = [each for group in races.values() for each in group]
        for workload, group in races.items():
            rate = rates(group)
            best = max(rate[depth] for depth in DEPTHS)
            ratios = (f"{rate[name] / rate['plain']:.2f}" for name in (*DEPTHS, "planner"))
            yield label, workload, f"{rate['plain']:.1f}", *ratios, f"{rate['planner'] / best:.2f}"


def drafter_rows(plain):
    config = json.loads((granite_folder() / "config.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_random_drafter(Path(scratch, "drafter"), config, layers=5, variant="generic")
        engines = {"plain": plain, "planner": start(model=str(folder))}
    # Prose, where copying cannot hide the drafter's cost.
    for label, sampling in SAMPLING.items():
        races = [
            race(engines, [p], sampling, seed) for seed in range(2) for p in WORKLOADS["prose"]
        ]
        yield label, *summary(races)


def batch_rows(plain, planner):
    engines = {"plain": plain, "planner": planner}
    batches = {
        "one of each workload": list(zip(*WORKLOADS.values(), strict=True)),
        "prose and new code": [WORKLOADS["prose"][:2] + WORKLOADS["new code"][:2]],
    }
    for label, sampling in SAMPLING.items():
        for name, groups in batches.items():
            yield (
                label,
                name,
                *summary([race(engines, group, sampling, seed=1) for group in groups]),
            )


def summary(races):
    rate, each = rates(races), [rates([one]) for one in races]
    median = statistics.median(one["planner"] / one["plain"] for one in each)
    return f"{rate['plain']:.1f}", f"{rate['planner'] / rate['plain']:.2f}", f"{median:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="depths, drafter or batch; all by default")
    tables = parser.parse_args().tables or ["depths", "drafter", "batch"]
    plain, planner = start(method="none"), start()
    columns = ["Plain tok/s", "Planner, overall", "Planner, median"]
    if "depths" in tables:
        header = ["Sampling", "Workload", "Plain tok/s", *(f"Depth {depth}" for depth in DEPTHS)]
        header += ["Planner", "Planner / best depth"]
        print_table("Copy drafting, times plain", header, depth_rows(plain, planner))
    if "drafter" in tables:
        title = "With a random five-layer DFlash drafter, times plain"
        print_table(title, ["Sampling", *columns], drafter_rows(plain))
    if "batch" in tables:
        header = ["Sampling", "Requests", *columns]
        print_table("Four requests at once, times plain", header, batch_rows(plain, planner))


if __name__ == "__main__":
    main()
