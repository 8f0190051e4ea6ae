"""What the layers of one pass share: its angles, and where its rows write and read the cache.

The host works it out once from the spans and the page table, with no loop over rows.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from torch import Tensor

from leadout.backends.interface import Rotary, Span
from leadout.backends.mlx.cache import PageGroup
from leadout.backends.mlx.placement import Numbers
from leadout.backends.paging import PAGE_TOKENS

# Metal has two fused kernels. One shares the keys out among the cores, and takes so many rows and
# so many queries of a KV head. The other takes more rows, in tiles of `TILE_ROWS`.
_FEW_ROWS, _FEW_QUERIES, TILE_ROWS = 8, 32, 32
# A masked key costs as much as any, so a window's prefill goes in pieces that each see fewer.
_WINDOW_PIECE_ROWS = 256
# macOS kills a command buffer after about five seconds. This bounds the rows times keys times query
# channels of one dispatch, to about 10^12 operations. MLX ends a buffer once it has read some 50
# million elements, which the keys and values of a long context are, so dispatches do not add up.
_DISPATCH_PRODUCTS = 2**38


# What multiplies each channel, and its partner. Both are [rows, 1, head_dim].
Angles = tuple[mx.array, mx.array]


class Heads(NamedTuple):
    """What decides how a layer reads its cache."""

    kv_heads: int
    # The query heads of each.
    group: int
    causal: bool
    window: int | None

    @property
    def few_rows(self) -> int:
        return max(min(_FEW_QUERIES // self.group, _FEW_ROWS), 1)


class Piece(NamedTuple):
    """Some rows of a span in a full layer. If causal, the last of them sees all the runs."""

    rows: range
    runs: Sequence[range]  # of a head's tokens


class Bundle(NamedTuple):
    """Pieces of spans in a window layer, padded to one shape."""

    rows: mx.array | None  # [pieces, height], or `None` for all the rows as they are
    height: int
    entries: mx.array  # [pieces, KV heads, keys]
    mask: mx.array | None  # [pieces, 1, height, keys]


class Windows(NamedTuple):
    bundles: Sequence[Bundle]
    # Each row's place among those of the bundles.
    order: mx.array | None


class Pass:
    """Each attribute but the spans is a function, which computes a result once."""

    def __init__(self, spans: Tensor, group: PageGroup, *, arranging: bool) -> None:
        self.spans = spans
        own = [Span(*span) for span in spans.tolist()]
        if arranging:
            group.arrange([_pages(group, span) for span in own])
        ranges = [np.arange(s.first_position, s.first_position + s.rows) for s in own]
        positions, slots = (
            np.concatenate(ranges),
            np.repeat([s.slot for s in own], [*map(len, ranges)]),
        )
        self.angles = functools.cache(functools.partial(_angles, positions))
        self.entries = functools.cache(functools.partial(_written, group, slots, positions))
        self.pieces = functools.cache(functools.partial(_pieces, group, own))
        self.windows = functools.cache(functools.partial(_windows, group, own))


class Passes:
    """A group's latest pass, which its layers all ask for with the very same spans."""

    def __init__(self, group: PageGroup) -> None:
        self.group = group
        self._latest: Pass | None = None

    def of(self, spans: Tensor, *, arranging: bool) -> Pass:
        if not self._latest or self._latest.spans is not spans:
            self._latest = Pass(spans, self.group, arranging=arranging)
        return self._latest


def _pages(group: PageGroup, span: Span) -> Numbers:
    return group.table[span.slot, : -(-(span.first_position + span.rows) // PAGE_TOKENS)]


def _angles(positions: Numbers, rotary: Rotary, head_dim: int) -> Angles:
    """MLX's own rotary kernel rounds the frequencies again, which shows at long contexts."""
    products = positions.astype(np.float32)[:, None] * np.array(rotary.frequencies, np.float32)
    cos, sin = (each(products, dtype=np.float64) * rotary.amplitude for each in (np.cos, np.sin))
    still = np.zeros((len(positions), head_dim - 2 * len(rotary.frequencies)))
    cosines, sines = (
        mx.array(np.concatenate(parts, 1, dtype=np.float32)[:, None])
        for parts in ([cos, cos, still + 1], [-sin, sin, still])
    )
    return cosines, sines


def _tokens(group: PageGroup, slots: Numbers, positions: Numbers) -> Numbers:
    places = group.placement.places[group.table[slots, positions // PAGE_TOKENS]]
    return places * PAGE_TOKENS + positions % PAGE_TOKENS


def _written(group: PageGroup, slots: Numbers, positions: Numbers, kv_heads: int) -> mx.array:
    """[rows, KV heads]."""
    return _indices(_tokens(group, slots, positions)[:, None] + np.arange(kv_heads) * group.tokens)


def _indices(numbers: Numbers) -> mx.array:
    return mx.array(numbers.astype(np.uint32))


def _pieces(group: PageGroup, spans: Sequence[Span], heads: Heads) -> list[Piece]:
    """One tile would go through a long context on a few cores, so a short span is cut up."""
    pieces = []
    for span in spans:
        places = group.placement.runs(_pages(group, span))
        step = heads.few_rows if span.rows <= TILE_ROWS else span.rows
        for first in range(0, span.rows, step):
            end = min(first + step, span.rows)
            keys = span.first_position + (end if heads.causal else span.rows)
            rows = range(span.first_row + first, span.first_row + end)
            pieces.append(Piece(rows, list(_first_tokens(places, keys))))
    return pieces


def dispatches(rows: int, keys: int, channels: int) -> list[range]:
    """The rows of each call of the fused kernel. The last takes in a rest too short for tiles."""
    step = max(_DISPATCH_PRODUCTS // (keys * channels * TILE_ROWS), 1) * TILE_ROWS
    starts = range(0, max(rows - _FEW_ROWS, 1), step)
    return [range(*ends) for ends in itertools.pairwise([*starts, rows])]


def _first_tokens(runs: Sequence[range], count: int) -> Iterator[range]:
    for places in runs:
        if tokens := range(places.start * PAGE_TOKENS, places.stop * PAGE_TOKENS)[:count]:
            yield tokens
        count -= len(tokens)


def _windows(group: PageGroup, spans: Sequence[Span], heads: Heads) -> Windows:
    assert heads.window
    by_height: dict[int, list[tuple[int, ...]]] = {}
    for first_row, rows, position, slot in spans:
        for first in range(0, rows, _WINDOW_PIECE_ROWS):
            count, start = min(rows - first, _WINDOW_PIECE_ROWS), position + first
            end = min(start + count + (0 if heads.causal else heads.window - 1), position + rows)
            piece = first_row + first, count, start, slot, max(start - heads.window + 1, 0), end
            by_height.setdefault((count > heads.few_rows) + (count > TILE_ROWS), []).append(piece)

    total, bundles, used = sum(span.rows for span in spans), [], 0
    order = np.empty(total, np.int64)
    for pieces in by_height.values():
        first_rows, counts, starts, slots, first_keys, ends = np.array(pieces).T[..., None]
        height = int(counts.max())
        if height > heads.few_rows:  # neither kernel takes the heights between
            height = max(height, _FEW_ROWS + 1)
        # Padding repeats a piece's last row and last key, so nothing unwritten is read.
        offsets = np.minimum(np.arange(height), counts - 1)
        keys = first_keys + np.arange((ends - first_keys).max())
        tokens = _tokens(group, slots, np.minimum(keys, ends - 1))
        entries = tokens[:, None] + np.arange(heads.kv_heads)[:, None] * group.tokens
        distances = (starts + offsets)[:, :, None] - keys[:, None]
        visible = (distances < heads.window) & (distances > (-1 if heads.causal else -heads.window))
        visible &= (keys < ends)[:, None]

        rows_of = first_rows + offsets
        order[rows_of] = used + np.arange(rows_of.size).reshape(rows_of.shape)
        used += rows_of.size
        is_whole = np.array_equal(rows_of.ravel(), np.arange(total))
        mask = None if visible.all() else mx.array(visible[:, None])
        bundles.append(
            Bundle(None if is_whole else _indices(rows_of), height, _indices(entries), mask)
        )
    return Windows(bundles, None if bundles[0].rows is None else _indices(order))
