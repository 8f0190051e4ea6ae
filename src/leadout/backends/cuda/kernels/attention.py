# mypy: ignore-errors
"""Paged attention, and what comes before it: head norms, rotary and the cache write.

Keys are dealt to lanes in runs of a few pages, by their position. Each lane has a softmax of its
own, which takes its pages in order, and the lanes are merged in order. A window has a lane for
each run that a tile can see, from the first such run on. A page or a lane that a row cannot see
changes none of its bits. So it matters neither which rows share a tile, nor whether programs share
the lanes.

Keys are [page, head, token, channel] and values [page, head, channel, token], as the products
want them. Values are always finite, since whole pages are multiplied, if only by zero.
A key of NaNs marks a token whose key or value was not finite, and spoils each row that sees it.
An int8 cache also has scales, [page, head, key or value, token], and the key's scale is its mark.
"""

import triton
import triton.language as tl

from leadout.backends import paging
from leadout.backends.cuda.kernels.numbers import (
    as_bits,
    clip,
    device_function,
    dot,
    narrow,
    renamed,
    sigmoid,
    softplus,
    widen,
)
from leadout.backends.cuda.kernels.rows import sum_segments

PAGE = tl.constexpr(paging.PAGE_TOKENS)
# A tile holds this many pairs of a row and a query head, all with the same key head.
QUERIES = tl.constexpr(64)
# Shared lanes are merged for this many queries at once, with this many channels being loaded.
_MERGED_QUERIES = tl.constexpr(16)
_MERGED_CHANNELS = tl.constexpr(1280)
_NO_SCORE = tl.constexpr(-1e30)
_MARKS_AT_ONCE = tl.constexpr(128)


@device_function
def find_span(spans, sequences, target, group, TILES: tl.constexpr):
    """The last span that starts at or before a row, or a tile. If none does, it has no rows."""
    index = tl.program_id(0) * 0 - 1
    for first in range(0, sequences, 128):
        ids = first + tl.arange(0, 128)
        starts = tl.load(spans + 4 * ids, ids < sequences, 0)
        if TILES:
            starts = starts * group // QUERIES + ids
        index += tl.sum(((ids < sequences) & (starts <= target)).to(tl.int32))
    span, found = spans + 4 * index, index >= 0
    first_row, rows = tl.load(span, found, 0), tl.load(span + 1, found, 0)
    return index, first_row, rows, tl.load(span + 2, found, 0), tl.load(span + 3, found, 0)


@device_function
def _hadamard(heads, BLOCK: tl.constexpr):
    """As `ops.hadamard`. Every stage has the same form, and the last restores the order."""
    COUNT: tl.constexpr = heads.shape[0] * heads.shape[1] // BLOCK
    blocks = tl.reshape(heads, (COUNT, BLOCK)) * BLOCK**-0.5
    for stage in tl.static_range(8):
        if 2**stage < BLOCK:
            even, odd = tl.split(tl.reshape(blocks, (COUNT, BLOCK // 2, 2)))
            halves = tl.permute(tl.join(even + odd, even - odd), (0, 2, 1))
            blocks = tl.reshape(halves, (COUNT, BLOCK))
    return tl.reshape(blocks, heads.shape)


@device_function
def _to_int8(heads):
    """The codes and each head's scale, which is NaN if one of its channels is not finite."""
    is_finite = tl.abs(heads) < float("inf")
    heads = tl.where(is_finite, heads, 0.0)
    peaks = tl.max(tl.where(is_finite, tl.abs(heads), float("inf")), 1)[:, None]
    scaled = heads * tl.div_rn(127.0, tl.maximum(peaks, 1e-30))
    # Adding 1.5 * 2**23 leaves the nearest integer in the lowest bits.
    codes = as_bits(scaled + 12582912.0).to(tl.int8)
    return codes, tl.where(peaks < float("inf"), peaks * (1 / 127), float("nan"))


@triton.jit(do_not_specialize=["segments", "sequences", "table_width"])
def prepare_heads(
    sums,  # [segments, rows, width], with queries from column 0
    segments,
    sums_stride,
    width,
    key_column,
    value_column,
    gate_column,
    norms,  # [2, DIM]: of queries and of keys
    query_epsilon,  # negative without a norm
    key_epsilon,
    frequencies,
    amplitude,
    spans,
    sequences,
    table,
    table_width,
    keys,
    values,
    scales,  # None unless they are int8
    key_scale,
    value_scale,
    queries,  # [rows, heads, DIM]
    query_scales,  # [rows, heads] for int8
    gates,  # [rows, heads, GATES]
    GROUP: tl.constexpr,  # query heads to a key head; 0 only writes the cache
    GATES: tl.constexpr,  # of a head: 0, 1 or DIM
    SIGMOID: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    _, first_row, rows, first_position, slot = find_span(spans, sequences, row, 1, False)
    if row >= first_row + rows:
        return
    position = first_position + row - first_row
    page = tl.load(table + slot * table_width + position // PAGE).to(tl.int64)

    # The tile's rows are the group's queries, its key and its value.
    members, channels = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    inside = (members < GROUP + 2) & (channels < DIM)
    is_query, is_key = inside & (members < GROUP), inside & (members == GROUP)
    query_heads = head * GROUP + members
    others = tl.where(members == GROUP, key_column, value_column) + head * DIM
    sums += row.to(tl.int64) * width
    starts = sums + tl.where(members < GROUP, query_heads * DIM, others)
    turning = (members <= GROUP) & (channels < 2 * PAIRS)
    partners = tl.where(channels < PAIRS, channels + PAIRS, channels - PAIRS)
    own = sum_segments(starts + channels, segments, sums_stride, inside)
    partner = sum_segments(starts + partners, segments, sums_stride, turning)

    epsilons = tl.where(members < GROUP, query_epsilon, key_epsilon)
    normed = (members <= GROUP) & (epsilons >= 0)
    inverse = tl.rsqrt(tl.sum(own * own, 1)[:, None] / DIM + tl.abs(epsilons))
    # Squares that overflow would give a head of zeros, which looks sound.
    inverse = tl.where(normed, tl.where(inverse > 0, inverse, float("nan")), 1.0)
    weights = norms + tl.where(members < GROUP, 0, DIM)
    own = own * inverse * tl.load(weights + channels, normed & inside, 1.0)
    partner = partner * inverse * tl.load(weights + partners, normed & turning, 1.0)
    angles = position.to(tl.float32) * tl.load(frequencies + channels, channels < 2 * PAIRS, 0.0)
    turned = (own * tl.cos(angles) + partner * tl.sin(angles)) * amplitude
    own = tl.where(turning, turned, own)
    # Clipping would hide an infinity.
    faulty = inside & ~(tl.abs(own) < float("inf"))
    marked = tl.max((faulty & (members >= GROUP)).to(tl.int32)) > 0
    own = tl.where(faulty | (is_key & marked), float("nan"), own)

    FP8: tl.constexpr = scales is None and keys.dtype.element_ty.primitive_bitwidth == 8
    start, token = (page * heads + head) * (PAGE * DIM) + 0 * members, position % PAGE
    is_value = inside & (members > GROUP)
    if scales is not None:
        own = tl.where(inside, own, 0.0)
        stored, own_scales = _to_int8(tl.where(members > GROUP, own, _hadamard(own, DIM & -DIM)))
        own_scales = tl.where((members > GROUP) & (own_scales != own_scales), 0.0, own_scales)
        which = (page * heads + head) * 2 + members - GROUP
        tl.store(scales + which * PAGE + token, own_scales, (members - GROUP) >> 1 == 0)
    else:
        scaled = tl.div_rn(own, tl.where(members == GROUP, key_scale, value_scale))
        scaled = tl.where((members > GROUP) & (scaled != scaled), 0.0, scaled)
        stored = narrow(clip(scaled, 448.0 if FP8 else 3.38e38), keys.dtype.element_ty)
    tl.store(keys + start + token * DIM + channels, stored, is_key)
    tl.store(values + start + channels * PAGE + token, stored, is_value)

    if GROUP > 0:
        places = row.to(tl.int64) * heads * GROUP + query_heads
        if scales is not None:
            tl.store(query_scales + places, own_scales, members < GROUP)
        else:
            stored = narrow(clip(own, 65504.0) if FP8 else own, queries.dtype.element_ty)
        tl.store(queries + places * DIM + channels, stored, is_query)
        if GATES > 0:
            columns = channels if GATES > 1 else tl.arange(0, 1)[None, :]
            gated = (members < GROUP) & (columns < GATES)
            sources = sums + gate_column + query_heads * GATES + columns
            logits = sum_segments(sources, segments, sums_stride, gated)
            factors = sigmoid(logits) if SIGMOID else softplus(logits)
            tl.store(gates + places * GATES + columns, factors, gated)


@device_function
def _merge(peak, mass, lane_peak, lane_mass):
    """The joint peak and mass, and the factors of the two totals."""
    higher = tl.maximum(peak, lane_peak)
    old, new = tl.exp2(peak - higher), tl.exp2(lane_peak - higher)
    return higher, mass * old + lane_mass * new, old[:, None], new[:, None]


@device_function
def _finish(
    out, gates, places, present, mass, total, value_scale, GATES: tl.constexpr, DIM: tl.constexpr
):
    channels = tl.arange(0, total.shape[1])[None, :]
    mask = present[:, None] & (channels < DIM)
    total *= (value_scale / tl.where(present, mass, 1.0))[:, None]
    if GATES == 1:
        total *= tl.load(gates + places, present, 0.0)[:, None]
    elif GATES > 1:
        total *= tl.load(gates + places[:, None] * DIM + channels, mask, 0.0)
    tl.store(out + places[:, None] * DIM + channels, narrow(total, tl.bfloat16), mask)


@device_function
def _lane_pages(pages, lane, lanes, run):
    """How many of so many pages are dealt to a lane."""
    return pages // (lanes * run) * run + tl.minimum(
        tl.maximum(pages % (lanes * run) - lane * run, 0), run
    )


@device_function
def _nothing(COUNT: tl.constexpr, DIM_BLOCK: tl.constexpr):
    """A softmax that has seen no key: its highest score, its mass and its weighted values."""
    peak, mass = tl.full((COUNT,), _NO_SCORE, tl.float32), tl.full((COUNT,), 0, tl.float32)
    return peak, mass, tl.full((COUNT, DIM_BLOCK), 0, tl.float32)


@device_function
def _attend_pages(
    queries, keys, values, scales, table, origin, pages, lane, turn, count, lanes, run_shift,
    lowest, highest, score_scale, DIM: tl.constexpr, MERGE: tl.constexpr,
):  # fmt: skip
    """`pages` are dealt from the page `origin` on. It takes `count`, from a lane's `turn` on.

    With MERGE they go on into the next lanes, in a single loop so that loads keep running ahead.
    Each query sees the positions from its `lowest` to its `highest`, and has its `score_scale`.
    """
    tokens, channels, run = tl.arange(0, PAGE), tl.arange(0, queries.shape[1]), 1 << run_shift
    keys += tokens[None, :] * DIM + channels[:, None]
    # With results wider than high, Triton would give each warp some keys of every query.
    HALF: tl.constexpr = queries.shape[1] // 2
    low = tl.arange(0, HALF)[None, :]
    values += low * PAGE + tokens[:, None]
    peak, mass, early = _nothing(QUERIES, HALF)
    late = early
    all_peak, all_mass, all_early, all_late = peak, mass, early, late
    tl.assume(count > 0)
    for _ in range(count):
        page = origin + (lanes * (turn >> run_shift) + lane) * run + (turn & (run - 1))
        start = tl.load(table + page).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
        if scales is not None:
            key_scales = tl.load(scales + start * (2 * PAGE) + tokens[None, :])
            value_scales = tl.load(scales + start * (2 * PAGE) + PAGE + tokens[None, :])
        start *= PAGE * DIM
        page_keys = tl.load(keys + start, (channels < DIM)[:, None], 0.0)
        early_values = tl.load(values + start)
        late_values = tl.load(values + start + HALF * PAGE, low + HALF < DIM, 0.0)
        if scales is not None:
            scores = tl.dot(queries, page_keys, out_dtype=tl.int32).to(tl.float32) * key_scales
        else:
            scores = dot(queries, page_keys, tl.full((QUERIES, PAGE), 0, tl.float32))
        seen = (page * PAGE + tokens)[None, :]
        visible = (seen >= lowest[:, None]) & (seen <= highest[:, None])
        scores = tl.where(visible, scores * score_scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * kept + tl.sum(weights, 1)
        if scales is not None:
            weights = narrow(weights * value_scales, tl.bfloat16)
        else:
            weights = narrow(weights, queries.dtype)
        early = dot(weights, early_values, early * kept[:, None])
        late = dot(weights, late_values, late * kept[:, None])
        turn += 1
        if MERGE:
            ended = turn == _lane_pages(pages, lane, lanes, run)
            lane, turn = tl.where(ended, lane + 1, lane), tl.where(ended, 0, turn)
            # If a branch were the first to use them, Hopper would serialise every `wgmma`.
            early, late = renamed(early), renamed(late)
            if ended:
                all_peak, all_mass, old, new = _merge(all_peak, all_mass, peak, mass)
                all_early = tl.fma(early, new, all_early * old)
                all_late = tl.fma(late, new, all_late * old)
                # A total need not be zeroed. Its query's next key scales it by zero, and until
                # then it weighs nothing.
                peak = tl.full((QUERIES,), _NO_SCORE, tl.float32)
                mass = tl.full((QUERIES,), 0, tl.float32)
    if MERGE:
        peak, mass, early, late = all_peak, all_mass, all_early, all_late
    return peak, mass, tl.reshape(tl.permute(tl.join(early, late), (0, 2, 1)), queries.shape)


@device_function
def _any_marked(keys, scales, table, first, end, DIM: tl.constexpr):
    """Whether a position from `first` up to `end` has a key of NaNs, in this program's head."""
    marks = tl.full((_MARKS_AT_ONCE,), 0, tl.int32)
    for start in tl.range(first, end, _MARKS_AT_ONCE, num_stages=1):
        positions = start + tl.arange(0, _MARKS_AT_ONCE)
        pages = tl.load(table + positions // PAGE, positions < end, 0).to(tl.int64)
        heads = pages * tl.num_programs(1) + tl.program_id(1)
        if scales is not None:
            places = scales + heads * (2 * PAGE) + positions % PAGE
        else:
            places = keys + (heads * PAGE + positions % PAGE) * DIM
        channel = widen(tl.load(places, positions < end, 0.0))
        marks |= (channel != channel).to(tl.int32)
    return tl.max(marks) > 0


@device_function
def _places(members, first_row, group):
    """Where a span's queries for this program's key head are, among all rows' heads."""
    rows = (first_row + members // group).to(tl.int64)
    return (rows * tl.num_programs(1) + tl.program_id(1)) * group + members % group


@device_function
def _merge_shared(
    states, totals, places, present, lanes, used, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr
):
    """Other programs wrote these, so they are read past this multiprocessor's cache."""
    channels = tl.arange(0, DIM_BLOCK)[None, :]
    peak, mass, total = _nothing(_MERGED_QUERIES, DIM_BLOCK)
    AT_ONCE: tl.constexpr = _MERGED_CHANNELS // (DIM_BLOCK if DIM_BLOCK > 128 else 128)
    for first in tl.range(0, used, AT_ONCE, num_stages=1):
        for offset in tl.static_range(AT_ONCE):
            shares = places * lanes + first + offset
            held = tl.where(present, used, 0) > first + offset
            lane_peak = tl.load(states + 2 * shares, held, _NO_SCORE, cache_modifier=".cg")
            lane_mass = tl.load(states + 2 * shares + 1, held, 0.0, cache_modifier=".cg")
            sources, mask = (
                totals + shares[:, None] * DIM + channels,
                held[:, None] & (channels < DIM),
            )
            lane_total = tl.load(sources, mask, 0.0, cache_modifier=".cg")
            peak, mass, old, new = _merge(peak, mass, lane_peak, lane_mass)
            total = tl.fma(lane_total, new, total * old)
    return mass, total


@triton.jit(
    do_not_specialize=["sequences", "table_width", "group", "behind", "ahead", "lanes", "run_shift"]
)
def attend(
    queries,
    query_scales,
    gates,
    keys,
    values,
    scales,
    spans,
    sequences,
    table,
    table_width,
    out,
    states,  # None, or [rows, heads, lanes, 2] if each lane has a program of its own
    totals,  # [rows, heads, lanes, DIM] then
    arrivals,  # and [tiles, key heads], which is zero before and after
    group,
    behind,  # how far back a row sees,
    ahead,  # and how far forward within its span
    lanes,
    run_shift,  # a run has 2**run_shift pages
    score_scale,  # to the exponent of 2
    value_scale,
    GATES: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """Decoding and prefill have one tile shape, so that their sums are ordered alike."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest start first
    index, first_row, rows, first_position, slot = find_span(spans, sequences, tile, group, True)
    first = (tile - first_row * group // QUERIES - index) * QUERIES
    last_position = first_position + rows - 1
    first_page = tl.maximum(first_position + first // group - behind, 0) // PAGE
    furthest = first_position + (first + QUERIES - 1) // group + ahead
    origin, run = first_page >> run_shift << run_shift, 1 << run_shift
    pages = tl.minimum(furthest, last_position) // PAGE + 1 - origin
    lane, used = tl.program_id(2), tl.minimum((pages + run - 1) >> run_shift, lanes)
    if first >= rows * group or lane >= used:
        return

    members, channels = first + tl.arange(0, QUERIES), tl.arange(0, DIM_BLOCK)
    present, places = members < rows * group, _places(members, first_row, group)
    mask = present[:, None] & (channels < DIM)[None, :]
    own = tl.load(queries + places[:, None] * DIM + channels[None, :], mask, 0.0)
    if scales is not None:
        score_scale = (score_scale * tl.load(query_scales + places, present, 0.0))[:, None]
    positions = first_position + members // group
    lowest, highest = positions - behind, tl.minimum(positions + ahead, last_position)
    # Table entries before the window are not pages.
    turn = tl.where(lane == 0, first_page - origin, 0)
    count = (pages if states is None else _lane_pages(pages, lane, lanes, run)) - turn
    peak, mass, total = _attend_pages(
        own, keys, values, scales, table + slot * table_width, origin, pages, lane, turn, count,
        lanes, run_shift, lowest, highest, score_scale, DIM, states is None,
    )  # fmt: skip
    # The engine judges a chunk by its last row, which must also answer for those behind its window.
    if first + QUERIES >= rows * group and last_position - behind > first_position:
        own_table = table + slot * table_width
        marked = _any_marked(keys, scales, own_table, first_position, last_position - behind, DIM)
        mass = tl.where(marked & (highest == last_position), float("nan"), mass)
    if states is None:
        _finish(out, gates, places, present, mass, total, value_scale, GATES, DIM)
    else:
        shares = places * lanes + lane
        tl.store(states + 2 * shares, peak, present)
        tl.store(states + 2 * shares + 1, mass, present)
        tl.store(totals + shares[:, None] * DIM + channels[None, :], total, mask)
        # The tile's last program to arrive merges the lanes, in their own order.
        tl.debug_barrier()
        arrivals += tile * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") == used - 1:
            tl.store(arrivals, 0)
            for part in range(first, tl.minimum(first + QUERIES, rows * group), _MERGED_QUERIES):
                some = part + tl.arange(0, _MERGED_QUERIES)
                real, theirs = some < rows * group, _places(some, first_row, group)
                masses, merged = _merge_shared(
                    states, totals, theirs, real, lanes, used, DIM, DIM_BLOCK
                )
                _finish(out, gates, theirs, real, masses, merged, value_scale, GATES, DIM)
