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
FIELDS = tl.constexpr(11)
WARPS = 8
_NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
_BLOCK = tl.constexpr(4096)
_LIST_BLOCK = tl.constexpr(512)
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


@triton.jit(do_not_specialize=["logits_stride", "size"], do_not_specialize_on_alignment=["logits"])
def pick(logits, logits_stride, size, names, request, scratch, results, confidence):
    """`scratch` has three rows for each pick. A result is a token and its probability's bits."""
    options, results = request + FIELDS * tl.program_id(0), results + 2 * tl.program_id(0)
    values = scratch + 3 * tl.program_id(0).to(tl.int64) * size
    weights, candidates = values + size, (values + 2 * size).to(tl.pointer_type(tl.int32))
    _edit(logits + tl.load(options).to(tl.int64) * logits_stride, values, size, request, options)
    temperature, top_k = as_float(tl.load(options + 1)), tl.load(options + 2)
    top_p, min_p = as_float(tl.load(options + 3)), as_float(tl.load(options + 4))

    peaks, firsts = tl.full((_BLOCK,), float("-inf"), tl.float32), tl.arange(0, _BLOCK)
    for start in range(0, size, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        row = tl.load(values + columns, columns < size, float("-inf"))
        row = tl.where(row == row, row, float("inf"))
        peaks, firsts = tl.maximum(peaks, row), tl.where(row > peaks, columns, firsts)
    peak = tl.max(peaks)
    if tl.abs(peak) == float("inf"):
        tl.store(results, _NO_TOKEN)
        tl.store(results + 1, 0)
        return

    if temperature == 0:
        masses = tl.full((_BLOCK,), 0, tl.float32)
        for start in range(0, tl.where(confidence, size, 0), _BLOCK):
            columns = start + tl.arange(0, _BLOCK)
            masses += tl.exp(tl.load(values + columns, columns < size, float("-inf")) - peak)
        winner = tl.min(tl.where(peaks == peak, firsts, size))
        chance = 1 / tl.maximum(tl.sum(masses), 1.0)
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
