# mypy: ignore-errors
"""Choosing a token as the reference does, in one launch and without sorting.

A cheap bound first leaves a short list of candidates. The thresholds of top-k and top-p are then
found in that list, bit by bit. Barriers order a program's reads of what its other threads wrote.
"""

import triton
import triton.language as tl

from leadout.backends import interface
from leadout.backends.cuda.kernels.numbers import as_bits, as_float, device_function

# The int32 words of a pick. `picking.py` writes them.
FIELDS = tl.constexpr(13)
# A result is a token and its probability. `rank` adds the row's highest logit, its mass below that,
# the token's logit and its rank, and from this word on each of the likeliest tokens with its logit.
TOP = tl.constexpr(6)
WARPS = 8
_NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
_BLOCK = tl.constexpr(4096)
_LIST_BLOCK = tl.constexpr(512)
_PILE_BLOCK = tl.constexpr(256)
_ONE = tl.constexpr(0x3F800000)  # as a float's bits
_ONE_BITS = tl.constexpr(30)  # of a weight, which is at most 1


@device_function
def _edit(logits, values, size, request, options):
    """Copies a row of logits to `values`, with its mask and edits."""
    edited, edit_count = request + tl.load(options + 7), tl.load(options + 8)
    allowed, mask_words = request + tl.load(options + 9), tl.load(options + 10)
    for start in range(0, size, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        words = tl.load(allowed + columns // 32, columns // 32 < mask_words, 0)
        kept = (mask_words < 0) | (((words >> (columns % 32)) & 1) != 0)
        row = tl.load(logits + columns, columns < size, 0.0)
        tl.store(values + columns, tl.where(kept, row, float("-inf")), columns < size)
    tl.debug_barrier()
    for start in range(0, edit_count, _LIST_BLOCK):
        ids = start + tl.arange(0, _LIST_BLOCK)
        real, edits = ids < edit_count, edited + edit_count + 3 * ids
        columns = tl.load(edited + ids, real, 0)
        real &= columns < size
        value = tl.load(values + columns, real, 0.0)
        biased = value + as_float(tl.load(edits, real, 0))
        penalty = tl.where(real, as_float(tl.load(edits + 1, real, 0)), 1.0)
        changed = tl.where(biased > 0, tl.div_rn(biased, penalty), biased * penalty)
        changed += as_float(tl.load(edits + 2, real, 0))
        tl.store(values + columns, changed, real & (value != float("-inf")))
    tl.debug_barrier()


@device_function
def _measure(weights, count, least, BY_MASS: tl.constexpr):
    """The number of candidates that weigh at least `least`, or their mass."""
    total = tl.full((_LIST_BLOCK,), 0, tl.float32)
    for start in range(0, count, _LIST_BLOCK):
        ids = start + tl.arange(0, _LIST_BLOCK)
        each = tl.load(weights + ids, ids < count, -1.0)
        total += tl.where(each >= least, each if BY_MASS else 1.0, 0.0)
    return tl.sum(total)


@device_function
def _threshold(weights, count, wanted, BY_MASS: tl.constexpr):
    """The largest weight at which `_measure` reaches `wanted`, or else 0."""
    bits = count * 0
    for place in range(_ONE_BITS):
        tried = bits | (0x20000000 >> place)
        bits = tl.where(_measure(weights, count, as_float(tried), BY_MASS) >= wanted, tried, bits)
    return as_float(bits)


@device_function
def _mix(words):
    words = (words ^ (words >> 16)) * 0x7FEB352D
    words = (words ^ (words >> 15)) * 0x846CA68B
    return words ^ (words >> 16)


@device_function
def _noise(tokens, options):
    low, high = tl.load(options + 5).to(tl.uint32), tl.load(options + 6).to(tl.uint32)
    hashed = (_mix(_mix(tokens.to(tl.uint32) ^ low) + high) >> 1).to(tl.int32)
    # -log(1 - u), from whichever of u and 1 - u holds it precisely.
    u = (hashed.to(tl.float32) + 0.5) * 2.0**-31
    rest = ((0x7FFFFFFF - hashed).to(tl.float32) + 0.5) * 2.0**-31
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 0.05, series, -tl.log(rest))


@device_function
def _load_ordered(row, columns, size):
    """A NaN counts as the highest value, so that it cannot hide."""
    values = tl.load(row + columns, columns < size, float("-inf"))
    return tl.where(values == values, values, float("inf"))


@device_function
def _peaks(row, size, first, stride, COUNT: tl.constexpr, below, after):
    """Deals the columns from `first` on, `stride` apart, to COUNT piles. Returns each pile's
    highest value and its first column, among those that rank behind `below` at column `after`."""
    peaks, firsts = tl.full((COUNT,), float("-inf"), tl.float32), tl.full((COUNT,), size, tl.int32)
    for start in range(first, size, COUNT * stride):
        columns = start + tl.arange(0, COUNT) * stride
        values = _load_ordered(row, columns, size)
        behind = (columns < size) & ((values < below) | ((values == below) & (columns > after)))
        leads = behind & ((values > peaks) | (firsts == size))
        peaks, firsts = tl.where(leads, values, peaks), tl.where(leads, columns, firsts)
    return peaks, firsts


@device_function
def _highest(peaks, firsts, size):
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, firsts, size))


@device_function
def _mass(row, size, peak):
    masses = tl.full((_BLOCK,), 0, tl.float32)
    for start in range(0, size, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        masses += tl.exp(tl.load(row + columns, columns < size, float("-inf")) - peak)
    return tl.maximum(tl.sum(masses), 1.0)


@device_function
def _count_above(row, size, least):
    counts = tl.full((_BLOCK,), 0, tl.int32)
    for start in range(0, size, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        counts += (tl.load(row + columns, columns < size, float("-inf")) > least).to(tl.int32)
    return tl.sum(counts)


_VARYING = {
    "do_not_specialize": ["logits_stride", "size", "result_words"],
    "do_not_specialize_on_alignment": ["logits"],
}


@triton.jit(**_VARYING)
def rank(logits, logits_stride, size, request, results, result_words):
    """It follows `pick`. Each of the likeliest tokens costs a look at one pile, not at the row."""
    options = request + FIELDS * tl.program_id(0)
    results += result_words * tl.program_id(0)
    row = logits + tl.load(options).to(tl.int64) * logits_stride
    count, token = tl.load(options + 12), tl.load(results)
    if count < 0 or token == _NO_TOKEN:
        return
    peaks, firsts = _peaks(row, size, 0, 1, _BLOCK, float("inf"), -1)
    tl.store(results + 2, as_bits(tl.max(peaks)))
    tl.store(results + 3, as_bits(_mass(row, size, tl.max(peaks))))
    chosen = tl.load(row + token)
    tl.store(results + 4, as_bits(chosen))
    tl.store(results + 5, 1 + _count_above(row, size, chosen))
    for place in range(count):
        value, column = _highest(peaks, firsts, size)
        tl.store(results + TOP + 2 * place, column)
        tl.store(results + TOP + 2 * place + 1, as_bits(value))
        others, places = _peaks(row, size, column % _BLOCK, _BLOCK, _PILE_BLOCK, value, column)
        successor, its_column = _highest(others, places, size)
        peaks = tl.where(firsts == column, successor, peaks)
        firsts = tl.where(firsts == column, its_column, firsts)


@triton.jit(**_VARYING)
def pick(logits, logits_stride, size, request, results, result_words, names, scratch, confidence):
    """`scratch` has three rows for each pick."""
    options = request + FIELDS * tl.program_id(0)
    results += result_words * tl.program_id(0)
    forced = tl.load(options + 11)
    if forced != _NO_TOKEN:
        tl.store(results, forced)
        tl.store(results + 1, _ONE)
        return
    values = scratch + 3 * tl.program_id(0).to(tl.int64) * size
    weights, candidates = values + size, (values + 2 * size).to(tl.pointer_type(tl.int32))
    _edit(logits + tl.load(options).to(tl.int64) * logits_stride, values, size, request, options)
    temperature, top_k = as_float(tl.load(options + 1)), tl.load(options + 2)
    top_p, min_p = as_float(tl.load(options + 3)), as_float(tl.load(options + 4))

    peaks, firsts = _peaks(values, size, 0, 1, _BLOCK, float("inf"), -1)
    peak, likeliest = _highest(peaks, firsts, size)
    if tl.abs(peak) == float("inf"):
        tl.store(results, _NO_TOKEN)
        tl.store(results + 1, 0)
        return

    if temperature == 0:
        winner, chance = likeliest, 1 / _mass(values, tl.where(confidence, size, 0), peak)
    else:
        limited = (top_k > 0) & (top_k < size)
        if limited:
            # The peaks are distinct tokens, so the k-th of them bounds the k-th of all.
            tops, bits = tl.exp((peaks - peak) / temperature), top_k * 0
            for place in range(_ONE_BITS):
                tried = bits | (0x20000000 >> place)
                reached = tl.sum((tops >= as_float(tried)).to(tl.int32)) >= top_k
                bits = tl.where(reached, tried, bits)
            bound = as_float(bits)
        else:
            bound = (1 - top_p) / size  # all lighter tokens together are within top-p's tail
        bound = tl.maximum(tl.maximum(bound, min_p), 1e-30)

        masses, count = tl.full((_BLOCK,), 0, tl.float32), size * 0
        for start in range(0, size, _BLOCK):
            columns = start + tl.arange(0, _BLOCK)
            row = tl.load(values + columns, columns < size, float("-inf"))
            each = tl.exp((row - peak) / temperature)
            masses += tl.where(each >= min_p, each, 0.0)
            listed = each >= bound
            added = tl.sum(listed.to(tl.int32))
            if added > 0:
                places = count + tl.cumsum(listed.to(tl.int32), 0) - 1
                tl.store(weights + places, each, listed)
                tl.store(candidates + places, columns, listed)
            count += added
        tl.debug_barrier()
        mass = tl.sum(masses)
        if limited:
            bound = tl.maximum(bound, _threshold(weights, count, top_k.to(tl.float32), False))
            mass = _measure(weights, count, bound, True)
        if top_p < 1:
            bound = tl.maximum(bound, _threshold(weights, count, top_p * mass, True))

        best, leaders = tl.full((_LIST_BLOCK,), -1, tl.float32), tl.arange(0, _LIST_BLOCK)
        for start in range(0, count, _LIST_BLOCK):
            ids = start + tl.arange(0, _LIST_BLOCK)
            weight = tl.load(weights + ids, ids < count, -1.0)
            tokens = tl.load(candidates + ids, ids < count, 0)
            if names is not None:
                tokens = tl.load(names + tokens)
            ratio = tl.where(weight >= bound, weight / _noise(tokens, options), -1.0)
            best, leaders = tl.maximum(best, ratio), tl.where(ratio > best, ids, leaders)
        leader = tl.min(tl.where(best == tl.max(best), leaders, count))
        winner, chance = tl.load(candidates + leader), tl.load(weights + leader) / mass
    tl.store(results, winner if names is None else tl.load(names + winner))
    tl.store(results + 1, as_bits(chance))
