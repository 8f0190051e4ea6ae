"""What the experts' checksums cost, with half of the experts in memory.

A start is timed from the options to a running engine, so without Python's imports.
"""

import gc
import random
import shutil
import time
from contextlib import ExitStack, closing
from statistics import median
from unittest import mock

from leadout.backends.cpu.packing import Packer
from leadout.backends.cpu.tiers import DiskTiers
from leadout.loader.machine import copies_folder
from support.harness import generate, median_ratio, print_table

# Each row takes pairs of samples for about so long, and at least LEAST_PAIRS of them.
SECONDS = {"Later start": 25, "Decode": 15}
LEAST_PAIRS, PROMPT, DECODE = 4, 4, 24


def start(bench, model, checks):
    """Without `checks`, no checksum is computed, neither for writing nor after reading."""
    half, make_tiers = int(bench.weights(model).all_expert_bytes // 2), DiskTiers.__init__

    def unchecked_tiers(tiers, *arguments):
        make_tiers(tiers, *arguments)
        tiers.store.checks = False

    with ExitStack() as stack:
        if not checks:
            stack.enter_context(mock.patch.object(Packer, "checksum", lambda *_: 0))
            stack.enter_context(mock.patch.object(DiskTiers, "__init__", unchecked_tiers))
        gc.collect()  # or some starts would pay for those before them
        started = time.perf_counter()
        engine = bench.engine(model, expert_memory_bytes=half, max_model_len=256)
        return engine, time.perf_counter() - started


def compare(model, name, seconds_with):
    """The order in a pair is drawn: a virtual machine's page faults are slow every other start."""
    samples, deadline = {True: [], False: []}, time.monotonic() + SECONDS[name]
    order = random.Random(0)
    while len(samples[True]) < LEAST_PAIRS or time.monotonic() < deadline:
        for checks in order.sample([True, False], 2):
            samples[checks].append(seconds_with(checks))
    return summary(model, name, *samples.values())


def summary(model, name, checked, unchecked):
    pairs = len(checked)
    ratios = sorted(a / b for a, b in zip(checked, unchecked, strict=True))
    middle = f"{ratios[pairs // 4]:.3f} to {ratios[-1 - pairs // 4]:.3f}"
    medians = f"{median(checked):.3f}", f"{median(unchecked):.3f}"
    ratio, fastest = median_ratio(checked, unchecked), min(checked) / min(unchecked)
    return model, name, *medians, f"{ratio:.3f}", middle, f"{fastest:.3f}", pairs


def decoding(bench, model):
    with closing(start(bench, model, True)[0]) as engine:
        store, prompt = engine._runner.experts.tiers.store, bench.tokens(model, PROMPT)

        def decode(checks):
            store.checks = checks
            return generate(engine, prompt, DECODE + 1)[2]

        decode(True)
        row, stats = compare(model, "Decode", decode), engine.stats()
        hits = 1 - stats.expert_misses / stats.expert_reads
        return model, f"Decode of {DECODE} tokens, {hits:.0%} hits", *row[2:]


def rows(bench, model):
    def timed_start(checks):
        engine, seconds = start(bench, model, checks)
        engine.close()
        return seconds

    yield first_start(model, timed_start)
    yield compare(model, "Later start", timed_start)
    yield decoding(bench, model)
    shutil.rmtree(copies_folder())


def first_start(model, timed_start):
    """Writing the copy varies by a fifth between starts, so the checksums are timed within one."""
    checksum, spent, samples = Packer.checksum, [], []

    def timed_checksum(*arguments):
        started, result = time.perf_counter(), checksum(*arguments)
        spent.append(time.perf_counter() - started)
        return result

    with mock.patch.object(Packer, "checksum", timed_checksum):
        for _ in range(LEAST_PAIRS):
            shutil.rmtree(copies_folder(), ignore_errors=True)
            spent.clear()
            samples.append((seconds := timed_start(True), seconds - sum(spent)))
    return summary(model, "First start", *zip(*samples, strict=True))


def tables(bench):
    print_table(
        "Median seconds with and without the experts' checksums",
        ["Model", "Work", "With", "Without", "Ratio", "Middle half", "Of the fastest", "Pairs"],
        (row for model in bench.models for row in rows(bench, model)),
    )
