"""Half the experts in memory, against llama.cpp with its mapped file held to as much."""

import ctypes
import mmap
import multiprocessing
import os
import re
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.internals import Weights, engine_of
from benchmarks.peer import Peer, prepare
from benchmarks.tables import print_table
from benchmarks.timing import drop_from_page_cache, generate, paired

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
    advise(gguf, mmap.MADV_DONTNEED)
    drop_from_page_cache([gguf])
    [limit] = [p for p in (group / "memory.max", group / "memory.limit_in_bytes") if p.exists()]
    limit.write_text(str(cache_bytes))
    (group / "cgroup.procs").write_text(str(os.getpid()))
    pipe.send(None)
    for prompt, tokens in iter(pipe.recv, None):
        rates = []
        # With the kernel's read-ahead, and without it, as under --numa.
        for advice in (mmap.MADV_NORMAL, mmap.MADV_RANDOM):
            advise(gguf, advice)
            peer.restart(prompt)
            rates.append(peer.decode_rate(tokens))
        pipe.send(max(rates))


def advise(path, advice):
    """Of the file's mappings in this process."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(path.name):
            start, end = (int(each, 16) for each in re.match(r"(\w+)-(\w+)", line).groups())
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def row(bench, model):
    gguf = prepare(bench.folder(model), bench.work_folder / "peer", FORMATS[model])
    half, samples = Weights(gguf).all_expert_bytes // 2, []
    text, context = bench.tokens(model, 200 * TURNS), multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    options = {"expert_memory_bytes": half, "max_model_len": 256}
    with bench.load(model, gguf, **options) as loaded, memory_group() as group:
        cap, stats = gguf.stat().st_size - half, engine_of(loaded).stats
        peer = context.Process(target=run_peer, args=(far_end, gguf, bench.threads, group, cap))
        peer.start()
        far_end.close()
        try:
            pipe.recv()
            for turn in range(TURNS):
                prompt, before = text[200 * turn :][:PROMPT], stats()
                reply, after = generate(loaded, prompt, DECODE + 1), stats()
                misses = after.expert_misses - before.expert_misses
                hits = 1 - misses / (after.expert_reads - before.expert_reads)
                pipe.send((prompt, reply.tokens[:DECODE]))
                samples.append((reply.decode_rate, pipe.recv(), hits))
        finally:
            peer.kill()
            peer.join()
    # The first turn fills both sides' memory.
    ours, theirs, hits = zip(*samples[1:], strict=True)
    return model, *paired(ours, theirs), f"{median(hits):.0%}"


def table(bench):
    print_table(
        "Tokens a second with half the experts in memory",
        ["Model", "Decode", "llama.cpp", "Ratio (middle half)", "Hit rate"],
        (row(bench, model) for model in bench.models),
    )
