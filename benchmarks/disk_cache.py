"""What the KV cache's tier on disk gains and costs. Files leave the page cache before each read.

restart  Granite's first token at 8,192 tokens: cold, after an eviction and after a restart
restore  the rate at which 100,000 tokens of Laguna-S's pages return, beside the disk's own
decode   Granite's decode speed with and without writing
"""

import argparse
import mmap
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from leadout.backends.interface import PAGE_TOKENS
from leadout.backends.page_copy import TensorCopier
from leadout.cache.disk.folder import PageFolder
from leadout.cache.disk.tier import DiskTier
from leadout.cache.tier import Entry
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.loader.load import load_engine
from support.engines import ask, request
from support.harness import granite_folder, print_table, prose

CONTEXT, LAGUNA_TOKENS, DECODED = 8192, 100_000, 256
# Laguna-S and its drafter in FP8: by window, the layers and the pages of one resumable prefix.
LAGUNA_GROUPS = {None: (12, LAGUNA_TOKENS // PAGE_TOKENS), 512: (42, 16)}
LAYER_PAGE_BYTES = 2048 * PAGE_TOKENS
GRANITE_TOKEN_BYTES = 48 * 2**10
ONE_PROMPT_BYTES = (CONTEXT + PAGE_TOKENS) * GRANITE_TOKEN_BYTES
BLOCK_BYTES = 8 * 2**20
HEADER = ("", "GB", "seconds", "GB/s", "the disk's GB/s", "share")


def granite(folder=None, **options):
    plain = SpeculativeConfig.parse({"method": "none"})
    options |= {"quantization": "nvfp4", "max_model_len": CONTEXT + 2, "speculative": plain}
    where = {"kv_cache_dir": str(folder)} if folder else {}
    return closing(load_engine(EngineOptions(model=str(granite_folder()), **options, **where)))


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def forget(folder):
    """Drops its files from the page cache, and gives their size."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != "partial"]
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in paths)


def disk_rate(path):
    """The best of one, two and four readers of one large file, in large direct reads."""

    def read(offsets):
        buffer, descriptor = mmap.mmap(-1, BLOCK_BYTES), os.open(path, os.O_RDONLY | os.O_DIRECT)
        for offset in offsets:
            os.preadv(descriptor, [buffer], offset)
        os.close(descriptor)

    def rate(readers):
        offsets = range(0, size := path.stat().st_size, BLOCK_BYTES)
        with ThreadPoolExecutor(readers) as threads:
            parts = [offsets[first::readers] for first in range(readers)]
            return size / timed(lambda: list(threads.map(read, parts)))[1]

    return max(map(rate, (1, 2, 4)))


def beside_the_disk(name, size, work, restore, turns):
    """`restore` gives its own seconds. The disk's rate is taken after each, on as many bytes."""
    probe = work / "probe"
    with probe.open("wb") as file:
        for _ in range(size // BLOCK_BYTES):
            file.write(os.urandom(BLOCK_BYTES))
    pairs = []
    for _ in range(turns):
        forget(work)
        pairs.append((restore(), disk_rate(probe)))
    probe.unlink()
    seconds, rate = (statistics.median(column) for column in zip(*pairs, strict=True))
    share = statistics.median(size / ours / theirs for ours, theirs in pairs)
    figures = (f"{each:.2f}" for each in (size / 1e9, seconds, size / seconds / 1e9, rate / 1e9))
    print_table("Restoring", HEADER, [(name, *figures, f"{share:.0%}")])
    return seconds


def restart(work, turns):
    def first_token(engine):
        reply, seconds = timed(ask, engine, asked)
        assert (reply.ids, reply.finish.cached_tokens) == (expected.ids, CONTEXT)
        assert engine.stats().prefix_disk_hit_tokens >= CONTEXT
        return seconds

    def after_an_eviction():
        """The cache has room for one such prompt, so another takes all its pages."""
        ask(engine, replace(asked, cache_salt=b"other"))
        forget(folder)
        return first_token(engine)

    def after_a_restart():
        with granite(folder) as restarted:
            return first_token(restarted)

    with granite(folder := work / "restart", kv_cache_memory_bytes=ONE_PROMPT_BYTES) as engine:
        tokens = engine.info.tokenizer.encode(prose() * 20, add_special_tokens=False)
        asked = request(tokens[: CONTEXT + 1], max_tokens=1, temperature=0)
        expected, cold = timed(ask, engine, asked)
        size = CONTEXT * GRANITE_TOKEN_BYTES
        evicted = beside_the_disk(
            "Granite, after an eviction", size, work, after_an_eviction, turns
        )
    restarted = beside_the_disk("Granite, after a restart", size, work, after_a_restart, turns)
    print(f"The first token takes {cold:.1f} s cold. That is {cold / evicted:.0f} times as long as")
    print(f"after an eviction, and {cold / restarted:.0f} times as long as after a restart.")


def restore(work, turns):
    """The real tier, between its folder and a cache of Laguna-S's shape that no model uses."""
    pages = {
        Entry(window, place, place.to_bytes(16)): place
        for window, (_, count) in LAGUNA_GROUPS.items()
        for place in range(count)
    }

    def fresh_cache():
        """As in the CPU back end, the memory is committed when it is first written."""
        storage = {window: [] for window in LAGUNA_GROUPS}
        for window, (layers, count) in LAGUNA_GROUPS.items():
            for _ in range(layers):
                memory = mmap.mmap(-1, count * LAYER_PAGE_BYTES, mmap.MAP_PRIVATE)
                memory.madvise(mmap.MADV_HUGEPAGE)
                storage[window].append(torch.frombuffer(memory, dtype=torch.uint8).view(count, -1))
        return storage

    def tier(storage):
        copier = TensorCopier(storage, torch.device("cpu"))
        return closing(DiskTier(PageFolder(work / "restore", None), copier, b""))

    def read_into(disk):
        started = time.perf_counter()
        assert all(map(disk.has, pages))
        disk.start_restore(pages)
        while (unreadable := disk.restore_result()) is None:
            disk.advance(wait=True)
        assert not unreadable
        return time.perf_counter() - started

    def into_fresh_memory():
        with tier(fresh_cache()) as disk:
            return read_into(disk)

    used = fresh_cache()
    for layer in chain(*used.values()):
        layer.view(torch.int64).random_()
    with tier(used) as disk:
        unsaved = list(pages.items())
        while (unsaved := unsaved[disk.save(unsaved[:512]) :]) or disk.is_busy:
            disk.advance(wait=True)
        size = forget(work)
        beside_the_disk("Laguna-S, into used memory", size, work, partial(read_into, disk), turns)
    beside_the_disk("Laguna-S, into fresh memory", size, work, into_fresh_memory, turns)
    layers = list(chain(*fresh_cache().values()))
    with ThreadPoolExecutor(4) as threads:
        _, seconds = timed(lambda: list(threads.map(lambda each: each.numpy().fill(1), layers)))
    print(f"Four threads commit {sum(each.numel() for each in layers) / seconds / 1e9:.2f} GB/s")


def decode(work, turns):
    def speed(engine, seed):
        asked = request([seed + 100], max_tokens=DECODED, seed=seed, ignore_eos=True)
        return (DECODED - 1) / ask(engine, asked).finish.decode_seconds

    with granite() as plain, granite(work / "decode") as writing:
        pairs = []
        for seed in range(4 * turns):
            order = [writing, plain][:: 1 if seed % 2 else -1]
            speeds = {engine: speed(engine, seed) for engine in order}
            pairs.append((speeds[writing], speeds[plain]))
    medians = (f"{statistics.median(column):.1f}" for column in zip(*pairs, strict=True))
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    print_table("Decode, tok/s", ("writing", "without", "ratio"), [(*medians, f"{ratio:.3f}")])


def main():
    tables = {table.__name__: table for table in (restart, restore, decode)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", help="all by default")
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.tables) - tables.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(tables)}")
    for name in options.tables or tables:
        with tempfile.TemporaryDirectory(dir=options.folder) as work:
            tables[name](Path(work), options.turns)


if __name__ == "__main__":
    main()
