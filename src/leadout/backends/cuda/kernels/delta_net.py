# mypy: ignore-errors
"""The gated delta net, in three launches: the convolution, the recurrence, and the gated norm.

A head is counted through the queries, the keys and the values. A *row* has the channels of every
head, and then the value heads' decays and strengths. A page is the state, [value head, value
channel, key channel], and three rows before their convolution. A slot is a state and a ring of
such rows. Only the last launch writes what a slot's earlier pass left in the ring.

The prepared rows of a pass are followed by `draft_rows` for each span, which hold the rows that it
replays, the latest first. Replayed and new rows go through the same loops, and so get equal bits.
"""

import triton
import triton.language as tl

from leadout.backends import interface
from leadout.backends.cuda.kernels.attention import PAGE, find_span
from leadout.backends.cuda.kernels.numbers import device_function, narrow, sigmoid, softplus
from leadout.backends.cuda.kernels.rows import normalize, sum_segments

EARLIER = tl.constexpr(interface.DELTA_TAPS - 1)
_EPSILON = tl.constexpr(interface.DELTA_EPSILON)
# The value channels of a state that one program holds in its registers.
COLUMNS = tl.constexpr(8)


@device_function
def _page(entries, position, table_width):
    """The page for the state at a position, or -1."""
    has_place = (position % PAGE == 0) & (position > 0) & (position // PAGE < table_width)
    return tl.load(entries + position // PAGE, has_place, 0).to(tl.int64) - 1


@device_function
def _origin(entries, held, slot, first_position, draft_rows):
    """Whether the span starts its sequence, where its replay begins, and whether that is sound."""
    is_start = first_position == tl.load(entries)
    replayed = tl.where(is_start, 0, first_position - tl.load(held + slot))
    is_sound = (replayed >= 0) & (replayed <= draft_rows)
    return is_start, first_position - tl.where(is_sound, replayed, 0), is_sound


@device_function
def _prepared_row(position, first_position, first_row, index, all_rows, draft_rows):
    offset = position - first_position
    row = tl.where(offset < 0, all_rows + index * draft_rows - 1 - offset, first_row + offset)
    return row.to(tl.int64)


@triton.jit(
    do_not_specialize=[
        "segments",
        "sequences",
        "table_width",
        "all_rows",
        "draft_rows",
        "key_heads",
        "value_heads",
    ]
)
def prepare_rows(
    sums,  # [segments, rows, width], with the channels from column 0
    segments,
    sums_stride,
    width,
    decay_column,
    strength_column,
    convolution,
    rates,
    decay_bias,
    spans,
    sequences,
    table,
    table_width,
    pages,
    slots,
    held,  # the position of each slot's state
    prepared,
    all_rows,
    draft_rows,
    key_heads,
    value_heads,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    row, head = tl.program_id(0), tl.program_id(1)
    index, first_row, rows, first_position, slot = find_span(spans, sequences, row, 1, False)
    if row >= first_row + rows:
        return
    inside, channels = tl.arange(0, DIM_BLOCK) < DIM, head * DIM + tl.arange(0, DIM_BLOCK)
    state_size, all_channels = value_heads * DIM * DIM, tl.num_programs(1) * DIM
    row_size, ring_rows = all_channels + 2 * value_heads, EARLIER + draft_rows
    page_size = state_size + EARLIER * row_size
    ring = slots + slot.to(tl.int64) * (state_size + ring_rows * row_size) + state_size
    entries = table + slot * table_width
    is_start, origin, _ = _origin(entries, held, slot, first_position, draft_rows)
    before = pages + _page(entries, first_position, table_width) * page_size + state_size
    value_head = head - 2 * key_heads
    own = first_position + row - first_row

    for position in range(tl.where(row == first_row, origin, own), own + 1):
        page = tl.where(position == own, _page(entries, position + 1, table_width), -1)
        total = tl.full((DIM_BLOCK,), 0, tl.float32)
        for tap in tl.static_range(EARLIER + 1):
            offset = position - EARLIER + tap - first_position
            places = sums + (first_row + offset).to(tl.int64) * width + channels
            values = sum_segments(places, segments, sums_stride, inside & (offset >= 0))
            in_ring = ring + (position + tap) % ring_rows * row_size + channels
            is_stored = inside & (offset < 0) & (first_position > 0)
            if is_start:
                stored = tl.load(before + (EARLIER + offset) * row_size + channels, is_stored, 0.0)
            else:
                stored = tl.load(in_ring, is_stored, 0.0)
            values = tl.where(offset < 0, stored, values)
            weights = tl.load(convolution + tap * all_channels + channels, inside, 0.0)
            total = tl.fma(values, weights, total)
            if tap > 0:
                kept = pages + page * page_size + state_size + (tap - 1) * row_size
                tl.store(kept + channels, values, inside & (page >= 0))
                tl.store(in_ring, values, inside & is_start & (row == first_row) & (offset < 0))
        total *= sigmoid(total)
        out = prepared + row_size * _prepared_row(
            position, first_position, first_row, index, all_rows, draft_rows
        )
        if value_head < 0:
            inverse = tl.rsqrt(tl.sum(total * total) + _EPSILON)
            # Squares that overflow would give a head of zeros, which looks sound.
            inverse = tl.where(inverse > 0, inverse, float("nan"))
            total *= inverse * tl.where(head < key_heads, DIM**-0.5, 1.0)
        else:
            pair = tl.arange(0, 2)
            factor_places = all_channels + pair * value_heads + value_head
            if position < first_position:
                factors = tl.load(
                    ring + (position + EARLIER) % ring_rows * row_size + factor_places
                )
            else:
                columns = tl.where(pair == 0, decay_column, strength_column) + value_head
                sources = sums + row.to(tl.int64) * width + columns
                logits = sum_segments(sources, segments, sums_stride, pair >= 0)
                steps = softplus(logits + tl.load(decay_bias + value_head))
                decays = tl.exp(tl.load(rates + value_head) * steps)
                factors = tl.where(pair == 0, decays, sigmoid(logits))
            tl.store(out + factor_places, factors)
        tl.store(out + channels, total, inside)


@device_function
def _operands(row, query_places, key_places, value_places, decay_place, value_heads, inside):
    query, key = tl.load(row + query_places, inside, 0.0), tl.load(row + key_places, inside, 0.0)
    decay, strength = tl.load(row + decay_place), tl.load(row + decay_place + value_heads)
    return query, key, tl.load(row + value_places), decay, strength


@triton.jit(do_not_specialize=["table_width", "all_rows", "draft_rows", "key_heads", "is_tiled"])
def scan(
    prepared,
    results,  # [rows, value heads, DIM]
    spans,
    table,
    table_width,
    pages,
    slots,
    held,
    all_rows,
    draft_rows,
    key_heads,
    is_tiled,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    head, index, value_heads = tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    first_row, rows = tl.load(spans + 4 * index), tl.load(spans + 4 * index + 1)
    first_position, slot = tl.load(spans + 4 * index + 2), tl.load(spans + 4 * index + 3)
    if first_row >= all_rows:
        return
    channels = tl.arange(0, DIM_BLOCK)
    inside, columns = (
        channels < DIM,
        head * DIM + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS),
    )
    state_size, all_channels = value_heads * DIM * DIM, (2 * key_heads + value_heads) * DIM
    row_size = all_channels + 2 * value_heads
    places, mask = columns[:, None] * DIM + channels[None, :], inside[None, :]
    pages, page_size = pages + places, state_size + EARLIER * row_size
    live = slots + slot.to(tl.int64) * (page_size + draft_rows * row_size) + places
    entries = table + slot * table_width
    is_start, origin, is_sound = _origin(entries, held, slot, first_position, draft_rows)
    if is_start:
        page = _page(entries, first_position, table_width)
        state = tl.load(pages + page * page_size, mask & (page >= 0), 0.0)
        is_sound = (page >= 0) | (first_position == 0)
    else:
        state = tl.load(live, mask, 0.0)
    state = tl.where(is_sound, state, float("nan"))

    end = first_position + rows
    kept = tl.where(rows <= 1 + draft_rows, first_position + 1, end)
    key_head = tl.where(is_tiled != 0, head % key_heads, head // (value_heads // key_heads))
    query_places, decay_place = key_head * DIM + channels, all_channels + head
    key_places, value_places = query_places + key_heads * DIM, 2 * key_heads * DIM + columns
    row = _prepared_row(origin, first_position, first_row, index, all_rows, draft_rows)
    query, key, value, decay, strength = _operands(
        prepared + row * row_size,
        query_places, key_places, value_places, decay_place, value_heads, inside,
    )  # fmt: skip
    for position in tl.range(origin, end, num_stages=1):
        # The next row is on its way while this one, which waits for the last, is computed.
        later = tl.minimum(position + 1, end - 1)
        next_row = _prepared_row(later, first_position, first_row, index, all_rows, draft_rows)
        next_query, next_key, next_value, next_decay, next_strength = _operands(
            prepared + next_row * row_size,
            query_places, key_places, value_places, decay_place, value_heads, inside,
        )  # fmt: skip
        state *= decay
        change = strength * (value - tl.sum(state * key[None, :], 1))
        state = tl.fma(change[:, None], key[None, :], state)
        if position >= first_position:
            tl.store(results + row * value_heads * DIM + columns, tl.sum(state * query[None, :], 1))
            if position + 1 == kept:
                tl.store(live, state, mask)
            reached = _page(entries, position + 1, table_width)
            if reached >= 0:
                tl.store(pages + reached * page_size, state, mask)
        row, query, key, value = next_row, next_query, next_key, next_value
        decay, strength = next_decay, next_strength


@triton.jit(do_not_specialize=["segments", "sequences", "draft_rows", "value_heads"])
def finish_rows(
    sums,
    segments,
    sums_stride,
    width,
    gate_column,
    prepared,
    results,
    norm,
    epsilon,
    spans,
    sequences,
    slots,
    held,
    out,  # BF16 [rows, value heads, DIM]
    draft_rows,
    value_heads,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    row, head = tl.program_id(0), tl.program_id(1)
    _, first_row, rows, first_position, slot = find_span(spans, sequences, row, 1, False)
    if row >= first_row + rows:
        return
    channels = tl.arange(0, DIM_BLOCK)
    inside, all_channels = channels < DIM, tl.num_programs(1) * DIM
    state_size, row_size = value_heads * DIM * DIM, all_channels + 2 * value_heads
    ring_rows, value_head = EARLIER + draft_rows, head + value_heads - tl.num_programs(1)
    sums += row.to(tl.int64) * width
    if row + ring_rows >= first_row + rows:
        ring = slots + slot.to(tl.int64) * (state_size + ring_rows * row_size) + state_size
        ring += (first_position + row - first_row + EARLIER) % ring_rows * row_size
        values = sum_segments(sums + head * DIM + channels, segments, sums_stride, inside)
        tl.store(ring + head * DIM + channels, values, inside)
        if value_head >= 0:
            places = all_channels + tl.arange(0, 2) * value_heads + value_head
            tl.store(ring + places, tl.load(prepared + row.to(tl.int64) * row_size + places))
    if (row == first_row) & (head == 0):
        tl.store(held + slot, first_position + tl.where(rows <= 1 + draft_rows, 1, rows))
    if value_head >= 0:
        own = value_head * DIM + channels
        start = row.to(tl.int64) * value_heads * DIM
        result = normalize(tl.load(results + start + own, inside, 0.0), norm, epsilon, DIM)
        gates = sum_segments(sums + gate_column + own, segments, sums_stride, inside)
        tl.store(out + start + own, narrow(result * gates * sigmoid(gates), tl.bfloat16), inside)
