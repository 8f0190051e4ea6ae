"""The scheduler and the cache without a model: a page holds the prefix that was written to it."""

from leadout.backends.paging import FULL, PAGE_TOKENS, CacheGroup
from leadout.engine.interface import Request


def group_of(window):
    return CacheGroup("window", window) if window else FULL


class FakeJob:
    def __init__(self, tokens, max_length, branch_points=()):
        self.tokens, self.prompt_length, self.max_length = tokens, len(tokens), max_length
        self.request = Request(prompt=tokens, branch_points=branch_points)
        self.computed, self.cached_tokens = 0, None

    @property
    def uncomputed(self):
        return len(self.tokens) - self.computed


class Memory:
    def __init__(self, groups):
        self.groups, self.tables, self.cells = groups, {}, {}

    def write_table(self, group, slot, first, pages):
        self.tables.update(((group, slot, first + i), page) for i, page in enumerate(pages))

    def cell(self, group, job, position):
        page = self.tables[group, job.slot, position // PAGE_TOKENS]
        return group, page, position % PAGE_TOKENS

    def write(self, job, tokens):
        for group in self.groups:
            for position in range(job.computed, len(tokens)):
                self.cells[self.cell(group, job, position)] = tuple(tokens[: position + 1])

    def check(self, job, tokens):
        for group in self.groups:
            for position in range(max(job.computed - (group.window or 10**6) + 1, 0), len(tokens)):
                assert self.cells[self.cell(group, job, position)] == tuple(tokens[: position + 1])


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
            self.entries[entry] = [self.memory.cells[cell] for cell in cells]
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
