"""Engines that take turns a few rounds at a time on the same requests."""

import queue
import statistics
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from benchmarks.internals import chat_request, engine_of
from benchmarks.models import PLAIN, load_granite
from benchmarks.timing import HANDOVER_SECONDS

MAX_TOKENS = 160
TURN_TOKENS = 16


@contextmanager
def started(speculative, load=load_granite, **options):
    """A plain model, and one for each of the named settings."""
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(load(speculative_config=settings, **options))
            for name, settings in {"plain": PLAIN, **speculative}.items()
        }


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


def race(models, prompts, sampling, seed):
    """By model, the tokens and the seconds of decoding `prompts` at once."""
    params = {"max_tokens": MAX_TOKENS, "seed": seed, **sampling}
    requests = [chat_request(engine_of(models["plain"]), each, **params) for each in prompts]
    # Or a prompt that was raced before would be drafted from its earlier reply.
    requests = [replace(each, reuse_cached_prefix=False) for each in requests]
    racers = {name: Racer(engine_of(model), requests) for name, model in models.items()}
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


def summary(races):
    """Plain tokens a second, and the planner's multiple of that: overall, and in the median."""
    rate, each = rates(races), [rates([one]) for one in races]
    median = statistics.median(one["planner"] / one["plain"] for one in each)
    return rate["plain"], rate["planner"] / rate["plain"], median
