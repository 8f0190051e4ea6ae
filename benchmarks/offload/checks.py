"""What the experts' checksums cost, with half of the experts in memory."""

import shutil
import time
from functools import partial

from benchmarks.internals import Weights, expert_tiers
from benchmarks.tables import print_table
from benchmarks.timing import calls_timed, generate, in_turns, paired
from leadout.backends.cpu.expert_folder import copies_folder
from leadout.backends.cpu.packing import Packer

STARTS, TURNS, PROMPT, DECODE = 4, 16, 4, 24


def rows(bench, model):
    half, prompt = Weights(bench.folder(model)).all_expert_bytes // 2, bench.tokens(model, PROMPT)
    load = partial(bench.load, model, expert_memory_bytes=half, max_model_len=256)

    def first_start():
        """Writing the copy varies by a fifth between starts, so checksums are timed within one."""
        shutil.rmtree(copies_folder(), ignore_errors=True)
        started = time.perf_counter()
        with calls_timed(Packer, "checksum") as spent, load():
            seconds = time.perf_counter() - started
        return 1e3 * seconds, 1e3 * (seconds - sum(spent))

    def decode(checks, _):
        expert_tiers(loaded).store.checks = checks
        return 1e3 * generate(loaded, prompt, DECODE + 1).decode_seconds

    yield model, "First start", *paired(*zip(*(first_start() for _ in range(STARTS)), strict=True))
    with load() as loaded:
        decode(True, None)
        samples = in_turns([partial(decode, True), partial(decode, False)], range(TURNS))
    yield model, f"Decode of {DECODE} tokens", *paired(*samples)
    shutil.rmtree(copies_folder())


def table(bench):
    print_table(
        "Milliseconds with and without the experts' checksums",
        ["Model", "Work", "With", "Without", "Ratio (middle half)"],
        (row for model in bench.models for row in rows(bench, model)),
    )
