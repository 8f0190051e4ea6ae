"""What the KV cache's tier on disk gains and costs. Files leave the page cache before each read.

restart  Granite's first token at 8,192 tokens: cold, after an eviction and after a restart
restore  the time in which 100,000 tokens of Laguna-S's pages return
decode   Granite's decode speed with and without writing
"""

import mmap
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

import torch

from benchmarks.internals import engine_of
from benchmarks.models import encode, load_granite
from benchmarks.tables import count, parse_with_tables, print_table
from benchmarks.timing import drop_from_page_cache, generate, in_turns, paired
from leadout.backends.page_copy import TensorCopier
from leadout.backends.paging import FULL, PAGE_TOKENS, CacheGroup
from leadout.cache.disk.folder import PageFolder
from leadout.cache.disk.tier import DiskTier
from leadout.cache.tier import Entry
from support.engines import ask, request
from support.harness import granite_folder, prose

CONTEXT, LAGUNA_TOKENS, DECODED = 8192, 100_000, 256
# Laguna-S and its drafter in FP8: by group, the layers and the pages of one resumable prefix.
LAGUNA_GROUPS = {FULL: (12, LAGUNA_TOKENS // PAGE_TOKENS), CacheGroup("window", 512): (42, 16)}
LAYER_PAGE_BYTES = 2048 * PAGE_TOKENS
GRANITE_TOKEN_BYTES = 48 * 2**10
ONE_PROMPT_BYTES = (CONTEXT + PAGE_TOKENS) * GRANITE_TOKEN_BYTES

granite = partial(load_granite, max_model_len=CONTEXT + 2)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.name != "partial"]


def spread(measure, turns):
    seconds = [measure() for _ in range(turns)]
    return f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"


def first_tokens(work, turns):
    def first_token(model):
        engine = engine_of(model)
        drop_from_page_cache(files(work))
        started, reply = time.perf_counter(), ask(engine, asked)
        seconds = time.perf_counter() - started
        assert (reply.ids, reply.finish.cached_tokens) == (expected.tokens, CONTEXT)
        assert engine.stats().prefix_disk_hit_tokens >= CONTEXT
        return seconds

    def after_an_eviction():
        """The cache has room for one such prompt, so another takes all its pages."""
        ask(engine_of(model), replace(asked, cache_salt=b"other"))
        return first_token(model)

    def after_a_restart():
        with granite(kv_cache_dir=work) as restarted:
            return first_token(restarted)

    prompt = encode(granite_folder(), prose() * 20)[: CONTEXT + 1]
    asked = request(prompt, max_tokens=1, temperature=0)
    with granite(kv_cache_dir=work, kv_cache_memory_bytes=ONE_PROMPT_BYTES) as model:
        expected = generate(model, prompt, 1)
        yield "Not cached", f"{expected.prefill_seconds:.2f}"
        yield "After an eviction", spread(after_an_eviction, turns)
    yield "After a restart", spread(after_a_restart, turns)


def restoring(work, turns):
    """The real tier, between its folder and a cache of Laguna-S's shape that no model uses."""
    pages = {
        Entry(group, place, place.to_bytes(16)): place
        for group, (_, length) in LAGUNA_GROUPS.items()
        for place in range(length)
    }

    def fresh_cache():
        """As in the CPU back end, the memory is committed when it is first written."""
        storage = {group: [] for group in LAGUNA_GROUPS}
        for group, (layers, length) in LAGUNA_GROUPS.items():
            for _ in range(layers):
                memory = mmap.mmap(-1, length * LAYER_PAGE_BYTES, mmap.MAP_PRIVATE)
                memory.madvise(mmap.MADV_HUGEPAGE)
                storage[group].append(torch.frombuffer(memory, dtype=torch.uint8).view(length, -1))
        return storage

    def tier(storage):
        copier = TensorCopier(storage, torch.device("cpu"))
        return closing(DiskTier(PageFolder(work, None), copier, b""))

    def read_into(disk):
        drop_from_page_cache(files(work))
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
        size = f"{sum(path.stat().st_size for path in files(work)) / 1e9:.2f}"
        yield "Used memory", size, spread(partial(read_into, disk), turns)
    yield "Fresh memory", size, spread(into_fresh_memory, turns)


def decoding(work, turns):
    def speed(model, seed):
        return generate(model, [seed + 100], DECODED, temperature=1, seed=seed).decode_rate

    with granite(kv_cache_dir=work) as writing, granite() as plain:
        yield paired(*in_turns([partial(speed, writing), partial(speed, plain)], range(4 * turns)))


TABLES = {
    "restart": ("Granite's first token", ["Prompt", "Seconds"], first_tokens),
    "restore": ("Restoring Laguna-S's pages", ["Into", "GB", "Seconds"], restoring),
    "decode": ("Tokens a second", ["Writing", "Without", "Ratio (middle half)"], decoding),
}


def main(parser, words):
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--turns", type=count, default=5)
    options = parse_with_tables(parser, words, TABLES)
    for title, header, rows in map(TABLES.get, options.tables):
        with tempfile.TemporaryDirectory(dir=options.folder) as work:
            print_table(title, header, rows(Path(work), options.turns))
