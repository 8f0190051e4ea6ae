"""A SIMULATION: the real planner, against Laguna-S's bytes on a 273 GB/s machine.

No model runs. A round takes the time to read its weights, and the drafter is a random process
whose confidence is a noisy, overconfident view of each token's true chance.
"""

import math
import random
from types import SimpleNamespace

import numpy as np

from benchmarks.tables import print_table
from leadout.backends.interface import Picked
from leadout.speculation.cost import CostModel, Load, Mixture
from leadout.speculation.drafters.confidence import PRIORS, draft_from
from leadout.speculation.planner import Planner
from leadout.speculation.policy import FixedDepth

BANDWIDTH = 273e9
LAGUNA = Mixture(layers=47, experts=256, top_k=10)
EXPERT_BYTES = 3 * 3072 * 1024 * 9 / 16
# 3.73 billion dense weights at 8 bits.
DENSE_BYTES = 3.97e9
# The drafter in NVFP4, and the target's head at 8 bits.
DRAFT_BYTES = 0.63e9 + 0.33e9
# Distinct experts a layer by rows, as measured in patrickbdevaney/laguna-s1-cuda-server.
UNION = {1: 10, 3: 26, 5: 36, 9: 50, 16: 68}
BLOCK = 15
# Accepted drafts of 15, as users report them.
KINDS = {"filler": 1.2, "code": 5.5, "structured": 12.3}
# How far the tokens' chances spread within a kind: a beta distribution's concentration.
CONCENTRATION = 2.0
CONFIDENCE_NOISE = 1.0
TIMING_NOISE = 0.05
# On a loaded machine, this share of passes takes so many times as long.
STALLED, STALL = 0.05, 50


def mean_chance(accepted):
    """The chance a token at which a block of 15 has this many accepted."""
    chances = np.linspace(0, 1, 10001)
    return float(np.interp(accepted, sum(chances**k for k in range(1, BLOCK + 1)), chances))


class World:
    """One text, its drafter and its clock. Token 1 is the right one, and a wrong draft is 0."""

    source, priors = "dflash", PRIORS
    is_chain = False
    slot, scope, sampler = 0, b"", SimpleNamespace(greedy=True)

    def __init__(self, stretches, seed, stalls):
        self.stalls, self.neighbours = stalls, random.Random(-seed)
        self.random = random.Random(seed)
        self.now = self.working = 0.0
        self.tokens = [1]
        # Each position's difficulty is fixed, so that every policy meets the same text.
        self.guesses = []
        for kind, length in stretches:
            mean = mean_chance(KINDS[kind])
            self.guesses += [self._guess(mean) for _ in range(length)]

    def _guess(self, mean):
        chance = self.random.betavariate(CONCENTRATION * mean, CONCENTRATION * (1 - mean))
        odds = math.log(max(chance, 1e-6) / max(1 - chance, 1e-6))
        confidence = 1 / (1 + math.exp(-odds - self.random.gauss(0.5, CONFIDENCE_NOISE)))
        return int(self.random.random() < chance), confidence

    def propose(self, streams, depth):
        self.spend(DRAFT_BYTES)
        return [
            draft_from(
                "dflash", [Picked(*each) for each in self.guesses[len(self.tokens) :][:depth]]
            )
        ]

    def spend(self, size):
        seconds = size / BANDWIDTH * self.random.lognormvariate(0, TIMING_NOISE)
        # Only the planner sees a stall, so that a rate shows the choices and not the luck.
        self.working += seconds
        seconds *= STALL if self.neighbours.random() < self.stalls else 1
        self.now += seconds
        return seconds

    def verify(self, policy, rows):
        experts = LAGUNA.layers * float(np.interp(rows, list(UNION), list(UNION.values())))
        seconds = self.spend(DENSE_BYTES + experts * EXPERT_BYTES)
        policy.observe(
            Load(1, rows, len(self.tokens), rows * len(self.tokens)), seconds, round(experts), 0
        )


def tokens_per_second(stretches, depth, seed=0, stalls=0.0):
    """`depth` is `None` for the planner."""
    world = World(stretches, seed, stalls)
    if depth is None:
        policy = Planner(None, world, BLOCK, CostModel(LAGUNA), clock=lambda: world.now)
        for rows in (1, 2, 4, 8, 1):  # the engine's warm-up
            world.verify(policy, rows)
    else:
        policy = FixedDepth(world, depth)
    started = world.working
    while len(world.tokens) < len(world.guesses):
        [draft] = policy.plan([world], [BLOCK], BLOCK)
        drafted = list(draft.tokens) if draft else []
        world.verify(policy, 1 + len(drafted))
        committed = [1] * ([*drafted, 0].index(0) + 1)
        world.tokens += committed
        policy.settle(world, committed)
    return len(world.tokens) / (world.working - started)


def results(length=6000):
    """By text, the planner's rate and that of each fixed depth from 0."""
    texts = {kind: [(kind, length)] for kind in KINDS}
    texts["mix"] = [(kind, 200) for _ in range(length // 600) for kind in KINDS]
    return {
        name: (
            tokens_per_second(text, None),
            [tokens_per_second(text, d) for d in range(BLOCK + 1)],
        )
        for name, text in texts.items()
    }


def share_kept_under_stalls(kind, seed, length=1500):
    text = [(kind, length)]
    return tokens_per_second(text, None, seed, STALLED) / tokens_per_second(text, None, seed)


def main(parser, words):
    parser.parse_args(words)
    depths = (0, 1, 2, 3, 7, 15)
    print_table(
        "SIMULATION, tokens a second",
        ["Text", *(f"Depth {depth}" for depth in depths), "Best fixed", "Planner"],
        (
            [
                name,
                *(f"{fixed[depth]:.1f}" for depth in depths),
                f"{max(fixed):.1f} (depth {np.argmax(fixed)})",
                f"{planned:.1f}",
            ]
            for name, (planned, fixed) in results().items()
        ),
    )
    shares = {k: [share_kept_under_stalls(k, seed) for seed in range(1, 101)] for k in KINDS}
    print_table(
        f"SIMULATION, the speed kept with {STALLED:.0%} of passes stalled {STALL}-fold",
        ["Text", "Median of 100 starts", "Worst"],
        ((kind, f"{np.median(each):.3f}", f"{min(each):.3f}") for kind, each in shares.items()),
    )
