"""The scheduler and the cache without a model: a page holds the prefix that was written to it."""

import itertools

import torch

from leadout.backends.page_copy import TensorCopier
from leadout.backends.paging import FULL, PAGE_TOKENS, STATE, CacheGroup
from leadout.cache.disk.folder import BLOCK_BYTES, PageFolder
from leadout.cache.disk.tier import DiskTier
from leadout.cache.manager import KvCache
from leadout.cache.sizing import CachePlan
from leadout.cache.tier import Entry
from leadout.engine.interface import EngineStats, Request
from leadout.engine.scheduler import Scheduler

CHUNK, REPLY, RESULT = 2048, 2, 94


def group_of(window):
    if window == "state":
        return STATE
    return CacheGroup("window", window) if window else FULL


class FakeJob:
    def __init__(self, tokens, max_length, branch_points=(), reasoning=None):
        self.tokens, self.prompt_length, self.max_length = tokens, len(tokens), max_length
        self.request = Request(prompt=tokens, branch_points=branch_points, reasoning=reasoning)
        self.computed, self.cached_tokens = 0, None

    @property
    def uncomputed(self):
        return len(self.tokens) - self.computed


class Server:
    """It has so many `pages` of each group. Its `folder` holds `files` pages, whose bytes are 0."""

    def __init__(self, pages, folder=None, files=10**5):
        self.plan = CachePlan(pages=pages, max_running=4, pages_per_slot=10**4, nbytes=0)
        self.fresh, self.folder, self.files = itertools.count(), folder, files
        self.start()

    def start(self):
        disk = None
        if self.folder:
            pages = self.plan.pages.items()
            storage = {group: [torch.zeros(count, 8, dtype=torch.uint8)] for group, count in pages}
            copier = TensorCopier(storage, torch.device("cpu"))
            disk = DiskTier(PageFolder(self.folder, self.files * BLOCK_BYTES), copier, b"")
        self.cache = KvCache(self.plan, lambda *table: None, keep_prefixes=True, disk=disk)
        self.stats = EngineStats()
        self.scheduler = Scheduler(self.cache, self.stats, 0)

    def restart(self):
        self.cache.shut_down()
        self.start()

    def text(self, length):
        return list(itertools.islice(self.fresh, length))

    def serve(self, texts):
        """Runs jobs together. Each writes the rest of its text, as if 15 drafts held each round."""
        for job in texts:
            self.scheduler.add(job)
        while self.scheduler.jobs:
            schedule = self.scheduler.schedule(lambda *_: CHUNK)
            for job, rows in [*schedule.prefilling, *((job, 16) for job, _ in schedule.decoding)]:
                end = min(job.computed + rows, job.max_length - 1)
                if not self.cache.reserve(self.scheduler._leases[job], end):
                    end = job.computed + 1
                job.tokens += texts[job][len(job.tokens) : end + 1]
                self.scheduler.advance(job, end)
                if len(job.tokens) == job.max_length:
                    self.scheduler.remove(job)
            while self.cache.disk and self.cache.disk.is_busy:
                self.cache.disk.advance(wait=True)

    def ask(self, prompt, reply=None, **request):
        """Gives the tokens that hit."""
        text = [*prompt, *(reply or self.text(REPLY))]
        self.serve({(job := FakeJob(list(prompt), len(text), **request)): text})
        return job.cached_tokens

    def turn(self, history, **request):
        """Extends the history by a reply and a tool's result, and gives the tokens that hit."""
        cached = self.ask(history, reply := self.text(REPLY), **request)
        history += reply + self.text(RESULT)
        return cached

    def hit_share(self, turns):
        lengths, hits = zip(*((len(each), self.turn(each)) for each in turns), strict=True)
        return sum(hits) / sum(lengths)


class Memory:
    def __init__(self, groups, lookahead=0):
        self.groups = [group for group in groups if group != STATE]
        self.tables, self.cells = {}, {}
        self.has_states, self.lookahead = STATE in groups, lookahead

    def write_table(self, group, slot, first, pages):
        self.tables.update(((group, slot, first + i), page) for i, page in enumerate(pages))

    def cell(self, group, job, position):
        page = self.tables[group, job.slot, position // PAGE_TOKENS]
        return group, page, position % PAGE_TOKENS

    def write(self, job, tokens):
        for group in self.groups:
            for position in range(job.computed, len(tokens)):
                self.cells[self.cell(group, job, position)] = tuple(tokens[: position + 1])
        for place in range(job.computed // PAGE_TOKENS + 1, len(tokens) // PAGE_TOKENS + 1):
            if self.has_states and (entry := self.tables[STATE, job.slot, place]):
                state = tuple(tokens[: place * PAGE_TOKENS])
                self.cells |= {(STATE, entry - 1, at): state for at in range(PAGE_TOKENS)}

    def settle(self, job, end):
        """As an MTP head does, it writes the token after each page into that page."""
        for position in range(job.computed, end) if self.lookahead else ():
            self.cells[self.cell(FULL, job, position)] = tuple(job.tokens[: position + 2])

    def check(self, job, tokens):
        if self.has_states and 0 < job.computed == self.tables[STATE, job.slot, 0]:
            page = self.tables[STATE, job.slot, job.computed // PAGE_TOKENS] - 1
            assert self.cells[STATE, page, 0] == tuple(tokens[: job.computed])
        for group in self.groups:
            for position in range(max(job.computed - (group.window or 10**6) + 1, 0), len(tokens)):
                seen = position + 1 + self.lookahead * (group == FULL and position < job.computed)
                assert self.cells[self.cell(group, job, position)] == tuple(tokens[:seen])


class FlakyDisk:
    """A `Tier` that is slow, often has no room, loses entries, and fails to read others."""

    is_busy = False

    def __init__(self, memory, rng):
        self.memory, self.rng, self.entries = memory, rng, {}
        self.unread, self.unreadable, self.missing = {}, set(), []

    def has(self, entry):
        return entry in self.entries

    def save(self, pages):
        taken = self.rng.randint(0, len(pages))
        for entry, page in pages[:taken]:
            cells = ((entry.group, page, place) for place in range(PAGE_TOKENS))
            self.entries[Entry(*entry[:3])] = [self.memory.cells[cell] for cell in cells]
        return taken

    def refresh(self, entries):
        self.missing += [entry for entry in entries if entry not in self.entries]

    def start_restore(self, pages):
        assert not self.unread
        self.unread, self.unreadable = dict(pages), set()

    def restore_result(self):
        return None if self.unread else self.unreadable

    def cancel_restore(self):
        self.unread = {}

    def advance(self, *, wait):
        if self.entries and self.rng.random() < 0.02:
            del self.entries[self.rng.choice(list(self.entries))]
        while self.unread and self.rng.random() < 0.7:
            entry, page = self.unread.popitem()
            if entry not in self.entries or self.rng.random() < 0.05:
                self.unreadable.add(entry)
                self.entries.pop(entry, None)
            for place in range(PAGE_TOKENS):
                cell = None if entry in self.unreadable else self.entries[entry][place]
                self.memory.cells[entry.group, page, place] = cell
        missing, self.missing = self.missing, []
        return missing
