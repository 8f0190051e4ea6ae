"""A SIMULATION: the real n-gram drafter and planner, on recorded replies and a curve of costs.

No model runs. A draft holds as far as it equals the recorded reply, and a round takes the time that
a formula gives. The conversations are files of chat requests, named AGENT-MODEL-TASK.json. Those of
one agent and model share a salt. The drafter's and planner's constants were tuned on one half of
the agents, so the other half is the one to judge by.
"""

import itertools
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.speculation import simulation
from benchmarks.speculation.recorded import recordings
from benchmarks.tables import print_table
from leadout.speculation.cost import CostModel, Load, Mixture
from leadout.speculation.drafters.ngram import CopyDrafter
from leadout.speculation.planner import LEAST_COPY_CHANCE, Planner
from leadout.speculation.policy import FixedDepth
from support.engines import Text

TUNED_ON = ("claudecode", "hermes", "opencode", "openhands", "pi")
FIXED_DEPTH, MOST_DEPTH, SPARE_ROWS = 15, 31, 128
# CPU time with cold caches: of any planned round, of one that seeks copies, and of each search.
PLANNING_SECONDS, SEEKING_SECONDS, SEARCH_SECONDS = 4e-5, 1e-4, 5e-5


class Machine(NamedTuple):
    mixture: Mixture
    # Distinct experts a layer, by rows.
    union: dict
    # Of a pass, from that count and from each sequence's context and rows.
    seconds: Callable


def _granite_seconds(experts, contexts, rows):
    """Fitted to the CPU time of passes on one thread of the Zen 5 machine, with NVFP4 experts."""
    keys = sum(n / 8192 * math.hypot(14.5, 4.6 * r) for n, r in zip(contexts, rows, strict=True))
    return (4.5 + 1.2 * sum(rows) + 0.5 * experts + keys) / 1000


def _laguna_seconds(experts, contexts, rows):
    """Its bytes alone. Twelve full layers have eight heads of 128, in 8 bits."""
    weights = simulation.DENSE_BYTES + simulation.LAGUNA.layers * experts * simulation.EXPERT_BYTES
    return (weights + sum(contexts) * 12 * 2 * 8 * 128) / simulation.BANDWIDTH


MACHINES = {
    "Granite": Machine(
        Mixture(layers=24, experts=32, top_k=8),
        {1: 8, 2: 12.8, 3: 16.5, 4: 19, 6: 22.4, 8: 24.8, 16: 28.3, 32: 30, 128: 32},
        _granite_seconds,
    ),
    # The counts beyond 16 rows are extrapolated.
    "Laguna-S": Machine(simulation.LAGUNA, simulation.UNION | {32: 98, 128: 175}, _laguna_seconds),
}


class Replayed(Text):
    """One turn, as a drafter sees it. The prefill has given its first token."""

    def __init__(self, recording, turn, scope):
        super().__init__(turn.prompt, scope, recording.likely_text)
        self._reply = list(turn.reply)
        self.tokens.append(turn.reply[0])

    @property
    def left(self):
        return self.prompt_length + len(self._reply) - len(self.tokens)

    def verify(self, drafted):
        start = len(self.tokens) - self.prompt_length
        return self.commit(drafted, self._reply[start : start + len(drafted) + 1])


class ChargedDrafter(CopyDrafter):
    seconds = 0.0

    def propose(self, streams, depth):
        self.seconds += SEEKING_SECONDS + SEARCH_SECONDS * len(streams)
        return super().propose(streams, depth)


class Replay:
    """One server. `drafting` is "plain", "fixed" or "planned"."""

    def __init__(self, machine, drafting):
        self._own_seconds = self.tokens = self.steps = 0
        self._machine, self._noise = machine, random.Random(0)
        self._copier = ChargedDrafter(LEAST_COPY_CHANCE if drafting == "planned" else 0.0)
        self._policy = {
            "plain": None,
            "fixed": FixedDepth(self._copier, FIXED_DEPTH),
            "planned": Planner(self._copier, None, MOST_DEPTH, CostModel(machine.mixture)),
        }[drafting]
        for rows in (1, 2, 4, 8, 1):  # the engine's warm-up
            self._pass([1], [rows])

    @property
    def seconds(self):
        return self._own_seconds + self._copier.seconds

    def run(self, clients, at_once):
        """Each client is an iterator of turns, and sends the next as soon as one has ended."""
        waiting, running = iter(clients), {}
        while True:
            while len(running) < at_once and (client := next(waiting, None)):
                running[next(client)] = client
            if not running:
                return self
            self._round(list(running))
            for stream in [stream for stream in running if not stream.left]:
                self._copier.finish(stream)
                client = running.pop(stream)
                if following := next(client, None):
                    running[following] = client

    def _round(self, streams):
        drafts = [None] * len(streams)
        if self._policy:
            drafts = self._policy.plan(streams, [MOST_DEPTH] * len(streams), SPARE_ROWS)
            self._own_seconds += PLANNING_SECONDS
        drafted = [draft.tokens if draft else () for draft in drafts]
        contexts, rows = [len(s.tokens) for s in streams], [1 + len(each) for each in drafted]
        self._own_seconds += self._pass(contexts, rows)
        self.steps += len(streams)
        for stream, tokens in zip(streams, drafted, strict=True):
            self.tokens += len(committed := stream.verify(tokens))
            if self._policy:
                self._policy.settle(stream, committed)

    def _pass(self, contexts, rows):
        mixture, union, price = self._machine
        experts = float(np.interp(sum(rows), list(union), list(union.values())))
        seconds = price(experts, contexts, rows)
        if self._policy:
            row_keys = sum(n * r for n, r in zip(contexts, rows, strict=True))
            load = Load(len(rows), sum(rows), sum(contexts), row_keys)
            seen = seconds * self._noise.lognormvariate(0, simulation.TIMING_NOISE)
            self._policy.observe(load, seen, round(experts * mixture.layers), 0)
        return seconds


def turns_of(recording, *, shared=True):
    """Unless `shared`, it has a salt of its own."""
    scope = "-".join(recording.name.split("-")[: 2 if shared else None]).encode()
    return (Replayed(recording, turn, scope) for turn in recording.turns if len(turn.reply) > 1)


def speed_up(machine, batches, at_once=1, **options):
    """With the planner's tokens a step. Each batch of recordings runs until its last has ended."""
    plain, planned = Replay(machine, "plain"), Replay(machine, "planned")
    for replay, batch in itertools.product((plain, planned), batches):
        replay.run([turns_of(each, **options) for each in batch], at_once)
    return plain.seconds / planned.seconds, planned.tokens / planned.steps


def row(chosen, machine):
    fixed = Replay(machine, "fixed").run(map(turns_of, chosen), 1)
    cases = [(1, {"shared": False}), (1, {}), (4, {})]
    gains = [speed_up(machine, [chosen], at_once, **options) for at_once, options in cases]
    return f"{fixed.tokens / fixed.steps:.2f}", *(f"{gain:.2f} ({n:.2f})" for gain, n in gains)


def main(parser, words):
    parser.add_argument("conversations", type=Path, help="a folder of chat requests")
    parser.add_argument("--template", type=Path, help="a checkpoint's folder, in Granite's place")
    parser.add_argument("--machine", choices=MACHINES, default="Granite", help="the curve of costs")
    options = parser.parse_args(words)
    halves = {"Tuned on": [], "Held out": []}
    for each in recordings(options.conversations, options.template):
        halves["Tuned on" if each.name.split("-")[0] in TUNED_ON else "Held out"].append(each)
    print_table(
        f"SIMULATION of {options.machine}: times plain decoding (tokens a step)",
        ["Agents", f"Tokens a step at depth {FIXED_DEPTH}", "Own salts", "Shared", "Four at once"],
        ((name, *row(half, MACHINES[options.machine])) for name, half in halves.items() if half),
    )
