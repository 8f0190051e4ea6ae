"""Half the experts in memory, against llama.cpp with its mapped file held to as much."""

import ctypes
import mmap
import multiprocessing
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

from peer import Peer, prepare
from support.harness import generate, median_ratio, print_table, timed

FORMATS = {"granite": ("q4_0", "q4_0"), "slice": ("nvfp4", "q8_0")}
TURNS, PROMPT, DECODE = 4, 16, 32


@contextmanager
def memory_group():
    """Inside this process's own control group, so that every limit on that still holds."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next((f"memory{path}" for _, kinds, path in lines if kinds == "memory"), lines[-1][2])
    group = Path(f"/sys/fs/cgroup/{own}/leadout-peer-{os.getpid()}")
    group.mkdir()
    try:
        yield group
    finally:
        group.rmdir()


def run_peer(pipe, gguf, threads, group, cache_bytes):
    """What it holds before it joins the group is not counted, and later only weights are."""
    peer = Peer(gguf, threads, 256, repack=False)
    peer.feed(list(range(100, 100 + PROMPT)))
    drop_from_memory(gguf)
    [limit] = [p for p in (group / "memory.max", group / "memory.limit_in_bytes") if p.exists()]
    limit.write_text(str(cache_bytes))
    (group / "cgroup.procs").write_text(str(os.getpid()))
    pipe.send(None)
    for prompt, tokens in iter(pipe.recv, None):
        rates = []
        # With the kernel's read-ahead, and without it, as under --numa.
        for advice in (mmap.MADV_NORMAL, mmap.MADV_RANDOM):
            advise(gguf, advice)
            peer.reset()
            peer.feed(prompt)
            rates.append(len(tokens) / timed(lambda each: [peer.feed([t]) for t in each], tokens))
        pipe.send(max(rates))


def advise(path, advice):
    """Of the file's mappings in this process."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(path.name):
            start, end = (int(each, 16) for each in re.match(r"(\w+)-(\w+)", line).groups())
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def drop_from_memory(path):
    advise(path, mmap.MADV_DONTNEED)
    with path.open("rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Disk:
    """Its rate for pieces of an expert's size, with eight direct reads under way."""

    def __init__(self, path, piece):
        self._file, self._piece = os.open(path, os.O_RDONLY | os.O_DIRECT), piece
        self._pieces = path.stat().st_size // piece
        self._buffers = [mmap.mmap(-1, piece + 2**22, mmap.MAP_PRIVATE) for _ in range(8)]
        for buffer in self._buffers:
            buffer.madvise(mmap.MADV_HUGEPAGE)

    def bytes_per_second(self):
        each = max(2**25 // self._piece, 1)

        def read(buffer):
            for place in random.sample(range(self._pieces), each):
                os.preadv(
                    self._file, [memoryview(buffer)[2**21 :][: self._piece]], place * self._piece
                )

        with ThreadPoolExecutor(8) as pool:
            return 8 * each * self._piece / timed(lambda: list(pool.map(read, self._buffers)))


def row(bench, model):
    gguf = prepare(bench.folder(model), bench.work_folder / "peer", FORMATS[model])
    weights = bench.weights(model, "checkpoint", gguf)
    half = int(weights.all_expert_bytes // 2)
    text, context = bench.tokens(model, 200 * TURNS), multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    options = {"dense_precision": "checkpoint", "expert_memory_bytes": half, "max_model_len": 256}
    with closing(bench.engine(model, gguf, **options)) as engine, memory_group() as group:
        tiers, samples = engine._runner.experts.tiers, []
        disk = Disk(tiers.path, int(tiers.sizes[0]))
        cap = gguf.stat().st_size - half
        peer = context.Process(target=run_peer, args=(far_end, gguf, bench.threads, group, cap))
        peer.start()
        far_end.close()
        try:
            pipe.recv()
            for turn in range(TURNS):
                prompt, store = text[200 * turn :][:PROMPT], tiers.store
                before, reading = engine.stats(), store.reading_seconds
                tokens, _, seconds = generate(engine, prompt, DECODE + 1)
                after = engine.stats()
                missed = after.expert_missed_bytes - before.expert_missed_bytes
                misses = after.expert_misses - before.expert_misses
                hits = 1 - misses / (after.expert_reads - before.expert_reads)
                pipe.send((prompt, tokens[:DECODE]))
                rate = missed / (store.reading_seconds - reading)
                samples.append((DECODE / seconds, pipe.recv(), hits, rate, disk.bytes_per_second()))
        finally:
            peer.kill()
            peer.join()
    # The first turn fills both sides' memory.
    ours, theirs, hits, rates, disk_rates = zip(*samples[1:], strict=True)
    speeds = f"{median(ours):.1f}", f"{median(theirs):.1f}", f"{median_ratio(ours, theirs):.2f}"
    read = f"{median(rates) / 1e9:.2f} ({median_ratio(rates, disk_rates):.0%})"
    return model, *speeds, f"{median(hits):.0%}", read


def tables(bench):
    print_table(
        "Tokens a second with half the experts in memory",
        ["Model", "Decode", "llama.cpp", "Ratio", "Hit rate", "Misses' GB/s (of the disk's rate)"],
        (row(bench, model) for model in bench.models),
    )
