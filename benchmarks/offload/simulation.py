"""A simulation, and no measurement: Laguna-S on an RTX 5090, with its other experts on the host.

The real placement policy runs on routing traces, and bytes are turned into time. No trace of Laguna
itself is at hand. One is recorded from Granite, whose routing is far more even, and one is drawn to
the skew that is reported for Laguna-XS.
"""

import tempfile
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks.internals import Weights, expert_tiers
from benchmarks.tables import print_table
from benchmarks.timing import generate
from benchmarks.workloads import WORKLOADS
from leadout.backends.device_memory import DeviceMemory
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.loader.fitting import fit
from leadout.loader.resolve import resolve
from support import laguna_files, plans
from support.routing import hit_rate, skewed_routing

GIB = 2**30
# Assumed: 70% of the card's 1,792 GB/s, 70% of PCIe 5.0 x16's 64 GB/s, and a round's launches.
CARD_RATE, BUS_RATE, ROUND_SECONDS = 1254e9, 45e9, 0.002
REPLY_TOKENS = 200


def record(bench):
    """Granite's routing while it answers one prompt after another: [tokens, 1, its choices]."""
    almost_all = Weights(bench.folder("granite")).all_expert_bytes - 1
    with bench.load("granite", expert_memory_bytes=almost_all) as model:
        tiers, rounds = expert_tiers(model), []
        take_usage = tiers.take_usage
        tiers.take_usage = lambda: rounds.append(take_usage()) or rounds[-1]
        for prompt in chain(*WORKLOADS.values()):
            generate(model, [{"role": "user", "content": prompt}], REPLY_TOKENS)
    single = [np.flatnonzero(each.routed_rows) for each in rounds if each.routed_rows.max() == 1]
    return np.stack(single)[:, None], len(tiers.sizes)


def laguna_plan(gibibytes):
    with tempfile.TemporaryDirectory() as scratch:
        model = laguna_files.write_sparse_target(Path(scratch, "model"), laguna_files.REVISIONS[0])
        drafter = laguna_files.write_sparse_drafter(Path(scratch, "drafter"))
        options = EngineOptions(model=str(model), speculative=SpeculativeConfig(model=str(drafter)))
        memory = DeviceMemory(gibibytes * GIB, gibibytes * GIB, "gpu")
        files = resolve(options)
        return fit(options, files, plans.machine(files, memory, 110 * GIB))


def rows(bench):
    traces = {
        "recorded from Granite": record(bench),
        "35 of 256 do half": (skewed_routing(2400, 47), 47 * 256),
    }
    for gibibytes in (32, 24):
        plan = laguna_plan(gibibytes)
        share = plan.placement.fast_bytes / plan.placement.expert_bytes
        token = sum(plan.placement.row_bytes)
        dense = sum(w.loaded_bytes for w in plan.weights if w.kind not in ("experts", "embedding"))
        for name, (routing, experts) in traces.items():
            hits, copies = hit_rate(routing, experts, share, copies=True)
            # A swap's two directions are counted one after the other.
            seconds = (dense + hits * token) / CARD_RATE + (
                1 - hits + 2 * copies
            ) * token / BUS_RATE
            speed = 1 / (seconds + ROUND_SECONDS)
            yield (
                f"{gibibytes} GiB",
                name,
                f"{share:.0%}",
                f"{hits:.0%}",
                f"{copies:.1%}",
                f"{speed:.0f}",
            )


def table(bench):
    print_table(
        "SIMULATED plain decoding of Laguna-S at a short context",
        ["Card", "Routing", "Experts on the card", "Hit rate", "Swaps a read", "Tokens a second"],
        rows(bench),
    )
