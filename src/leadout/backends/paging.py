"""The cache's pages, and the groups of layers that share their numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leadout.backends.transfers import upload_into

PAGE_TOKENS = 32
CACHE_DTYPES = {"bfloat16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "int8": torch.int8}


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def token_bytes(dtype: torch.dtype, head_dim: int) -> int:
    """Of a key and a value of one head."""
    return 2 * (head_dim * dtype.itemsize + (4 if dtype == torch.int8 else 0))


class CacheGroup(NamedTuple):
    """Layers of which a row needs the same pages. They have one page table and one pool.

    `FULL` keeps every page of a sequence. Any other group holds only a sequence's last pages, so a
    prefix can be resumed only where a snapshot of those was kept. The cache, its tier on disk and
    the plan know no more of a window than these methods say. A page of `STATE` is a whole snapshot:
    the recurrent layers' state at the end of that page of tokens.
    """

    kind: Literal["full", "window", "state"]
    window: int = 0

    @property
    def snapshot_pages(self) -> int:
        """How many pages before its own the first row of a page needs."""
        assert self != FULL
        return 1 if self == STATE else pages_for(self.window - 1)

    def first_needed(self, end: int) -> int:
        """The first page that the row after `end` whole pages needs."""
        return 0 if self == FULL else max(end - self.snapshot_pages, 0)

    def decoding_pages(self, draft_tokens: int) -> int:
        """The most that a decoding request holds: the window, the page being filled, a draft."""
        return pages_for(self.window) + 1 + pages_for(draft_tokens + 1)


FULL, STATE = CacheGroup("full"), CacheGroup("state")


@dataclass(frozen=True, kw_only=True)
class PagedCache:
    """The shape of one layer's cache, which the back end allocates.

    FP8 holds value / scale. int8 has an FP32 scale for each token's key and value in each head.
    Its queries are rounded alike, and both they and the keys first go through `ops.hadamard`,
    which spreads out large channels. Attention scores are then integer dot products.

    A recurrent layer has a live FP32 state for each slot, and its pages are snapshots. Column 0 of
    its table is the position at which the slot's sequence starts. Column i is 0, or one more than
    the page for the state after i pages of tokens. A span that begins at the start reads that
    state, and a span that reaches a later one writes it.
    """

    page_table: Tensor  # int32 [slots, position // PAGE_TOKENS], on the back end's device
    pages: int
    dtype: torch.dtype
    key_scale: float = 1.0
    value_scale: float = 1.0
    # A recurrent layer can take back so many rows after a span's first. A longer span holds whole.
    draft_rows: int = 0

    def assign(self, slot: int, first: int, pages: Sequence[int]) -> None:
        """Set a slot's entries from `first` on, for the passes that are queued after this."""
        upload_into(self.page_table[slot, first : first + len(pages)], np.array(pages, np.int32))
