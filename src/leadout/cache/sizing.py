"""How many pages each kind of layer gets. Only full-attention layers grow with the context."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from leadout.backends.paging import FULL, PAGE_TOKENS, STATE, CacheGroup, pages_for

# A roomy cache holds one request of full length and a quarter more, or this many tokens for models
# of short context.
_ROOMY_TOKENS = 81920
_ROOMY_SNAPSHOTS = 64
# This first share of the room goes to windows alone, about a dozen of them: with just one, requests
# would queue and every snapshot would be evicted. A context is shortened to make this much room,
# unless its length was asked for.
MODEST_ROOM = 1 / 8
# Beyond a roomy cache, each further unit of room is this many tokens and one snapshot.
_GROWTH_TOKENS = 8192
# About 17 million tokens. Each page costs the scheduler some memory too.
_MOST_ROOM = 2048.0
# A request's latest recurrent snapshot stays until its next is taken. Of the further states, one in
# so many is a running request's own, and the others are snapshots.
_LEAST_STATES, _STATES_FOR_A_SLOT = 2, 3


@dataclass(frozen=True, kw_only=True)
class CachePlan:
    pages: Mapping[CacheGroup, int]
    # So many requests can always have their windows.
    max_running: int
    pages_per_slot: int
    nbytes: int
    # As in `CacheDemand`.
    draft_rows: int = 0
    lookahead: int = 0

    @property
    def tokens(self) -> int:
        """What full layers hold, or window layers if there are no others."""
        return self.pages.get(FULL, max(self.pages.values())) * PAGE_TOKENS


@dataclass(frozen=True, kw_only=True)
class CacheDemand:
    # The bytes of one page over all of a group's layers.
    page_bytes: Mapping[CacheGroup, int]
    max_model_len: int
    max_num_seqs: int
    max_round_rows: int
    max_draft_tokens: int
    # What the recurrent layers keep for each running request, to take back so many rows.
    draft_rows: int = 0
    slot_bytes: int = 0
    # On how many tokens after its own a page depends.
    lookahead: int = 0

    @property
    def least_bytes(self) -> int:
        """What one request of full length needs."""
        return self._plan(0).nbytes

    @property
    def growing_bytes(self) -> int:
        """The part of `least_bytes` that full-attention layers take."""
        return self._plan(0).pages.get(FULL, 0) * self.page_bytes.get(FULL, 0)

    def bytes_with(self, room: float) -> int:
        """`room` is 0 for the least that works and 1 for a roomy cache."""
        return self._plan(room).nbytes

    def longest_context(self, budget_bytes: int, room: float = 0, token_bytes: int = 0) -> int:
        """The largest `max_model_len`, up to the present one, that fits; 0 if none does.

        Each of its tokens takes `token_bytes` of the budget besides its pages.
        """
        low, high = 0, self.max_model_len
        while low < high:
            middle = (low + high + 1) // 2
            size = replace(self, max_model_len=middle)._plan(room).nbytes
            fits = size + middle * token_bytes <= budget_bytes
            low, high = (middle, high) if fits else (low, middle - 1)
        return low

    def plan(self, budget_bytes: int, *, take_all: bool) -> CachePlan:
        """Without `take_all` it is no more than roomy."""
        assert budget_bytes >= self.least_bytes
        if budget_bytes == self.least_bytes:
            return self._plan(0)
        low, high = 0.0, _MOST_ROOM if take_all else 1.0
        if self._plan(high).nbytes <= budget_bytes:
            return self._plan(high)
        for _ in range(64):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if self._plan(middle).nbytes <= budget_bytes else (low, middle)
            )
        return self._plan(low)

    def conversations(self, plan: CachePlan) -> float:
        """How many of full length it holds, rounded down to a tenth."""
        chunk = pages_for(self.max_round_rows)
        tenths = (
            10 * pages // plan.pages_per_slot
            if group == FULL
            else 10 * (pages - chunk) // self._decoding_pages(group)
            for group, pages in plan.pages.items()
            if group != STATE
        )
        return min(tenths) / 10

    def _decoding_pages(self, group: CacheGroup) -> int:
        """Of one request. Prefill chunks come on top, once."""
        whole = pages_for(self.max_model_len + self.max_draft_tokens)
        return min(group.decoding_pages(self.max_draft_tokens), whole)

    def _plan(self, room: float) -> CachePlan:
        room, growth = min(room, 1), max(room - 1, 0)
        pages_per_slot = pages_for(self.max_model_len + self.max_draft_tokens)
        pages: dict[CacheGroup, int] = {}
        max_running = self.max_num_seqs
        for group in self.page_bytes:
            if group == FULL:
                extra = max(pages_per_slot // 4, pages_for(_ROOMY_TOKENS) - pages_per_slot)
                pages[group] = pages_per_slot + int(
                    max(room - MODEST_ROOM, 0) / (1 - MODEST_ROOM) * extra
                    + growth * pages_for(_GROWTH_TOKENS)
                )
                continue
            requests = 1 + int(room * (self.max_num_seqs - 1 + _ROOMY_SNAPSHOTS) + growth)
            if group == STATE:
                max_running = min(max_running, -(-requests // _STATES_FOR_A_SLOT))
                pages[group] = requests - max_running + _LEAST_STATES
                continue
            pages[group] = requests * self._decoding_pages(group) + pages_for(self.max_round_rows)
            max_running = min(max_running, requests)
        return CachePlan(
            pages=pages,
            max_running=max_running,
            pages_per_slot=pages_per_slot,
            nbytes=sum(count * self.page_bytes[group] for group, count in pages.items())
            + max_running * self.slot_bytes,
            draft_rows=self.draft_rows,
            lookahead=self.lookahead,
        )
