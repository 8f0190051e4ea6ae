# mypy: ignore-errors
"""Work on whole rows: the residual stream and its norms, and routing."""

import triton
import triton.language as tl

from leadout.backends.cuda.kernels.numbers import device_function, narrow, sigmoid, widen

MOST_SEGMENTS = tl.constexpr(8)
_COUNTS_AT_ONCE = tl.constexpr(256)


@device_function
def sum_segments(places, segments, stride, mask):
    """A product's result. Unrolled, so that the loads do not wait for each other."""
    total = tl.load(places, mask, 0.0)
    if segments > 1:
        for segment in tl.static_range(1, MOST_SEGMENTS):
            total += tl.load(places + segment * stride, tl.where(mask, segments, 0) > segment, 0.0)
    return total


@device_function
def normalize(values, weight, epsilon, WIDTH: tl.constexpr):
    """A negative epsilon stands for no norm."""
    if epsilon >= 0:
        columns = tl.arange(0, values.shape[0])
        inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
        # Squares that overflow would give a row of zeros, which looks sound.
        values *= tl.where(inverse > 0, inverse, float("nan"))
        values *= tl.load(weight + columns, columns < WIDTH, 0.0)
    return values


@device_function
def _store_row(out, values, WIDTH: tl.constexpr):
    columns = tl.arange(0, values.shape[0])
    tl.store(out + columns, narrow(values, out.dtype.element_ty), columns < WIDTH)


@triton.jit
def copy_rows(
    source,
    source_stride,
    picked,  # None, or the source row of each row
    norm,
    epsilon,
    out,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source += source_stride * (row if picked is None else tl.load(picked + row).to(tl.int64))
    values = widen(tl.load(source + columns, columns < WIDTH, 0.0))
    _store_row(out + row * WIDTH, normalize(values, norm, epsilon, WIDTH), WIDTH)


@triton.jit(do_not_specialize=["segments", "tap_rows", "experts"])
def update_rows(
    hidden,  # updated in place if there are sums or routed rows
    hidden_stride,
    sums,  # None, or [segments, rows, padded width]
    segments,
    sums_stride,
    sum_weights,  # None, or a factor for each row of the sums
    routed,  # None, or [rows * TOP_K, padded width]
    route_weights,
    update_scale,
    tap,  # BF16 rows for a drafter
    tap_rows,
    tap_stride,
    tap_norm,
    tap_epsilon,
    out,  # BF16 rows for the next block, unless their stride is 0
    out_stride,
    norm,
    epsilon,
    counts,  # of each of the next block's experts, which are zeroed for its routing
    experts,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """What follows an update is not compiled in, so checking one block checks it in any place."""
    PADDED: tl.constexpr = (WIDTH + 127) // 128 * 128
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, hidden + row * hidden_stride + columns
    values = tl.load(places, inside, 0.0)
    if sums is not None or routed is not None:
        added = tl.full((BLOCK,), 0, tl.float32)
        if sums is not None:
            added = sum_segments(sums + row * PADDED + columns, segments, sums_stride, inside)
        if sum_weights is not None:
            added *= tl.load(sum_weights + row)
        for rank in tl.static_range(TOP_K):
            result = widen(tl.load(routed + (row * TOP_K + rank) * PADDED + columns, inside, 0.0))
            added += result * tl.load(route_weights + row * TOP_K + rank)
        values += added * update_scale
        tl.debug_barrier()  # in a narrow row, several threads have loaded the same value
        tl.store(places, values, inside)
    if out_stride != 0:
        _store_row(out + row * out_stride, normalize(values, norm, epsilon, WIDTH), WIDTH)
    if row < tap_rows:
        _store_row(tap + row * tap_stride, normalize(values, tap_norm, tap_epsilon, WIDTH), WIDTH)
    for first in range(0, tl.where(row == 0, experts, 0), _COUNTS_AT_ONCE):
        ids = first + tl.arange(0, _COUNTS_AT_ONCE)
        tl.store(counts + ids, 0, ids < experts)


@triton.jit(do_not_specialize=["segments", "rows", "experts", "top_k"])
def route(
    sums,  # the router's logits, [segments, rows, width]
    segments,
    sums_stride,
    width,
    bias,
    shared_column,
    shared_weights,  # None unless the shared MLP has a gate, whose logit is in that column
    live_rows,  # later rows are padding, and must not make an expert be read
    groups,
    experts_read,
    routed_rows,  # of each expert, ever
    rows,
    experts,
    top_k,
    softcap,
    scale,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    row, ids = tl.program_id(0), tl.arange(0, EXPERTS)
    if row >= tl.load(live_rows):
        return
    if shared_weights is not None:
        one = tl.arange(0, 1)
        gate = sum_segments(
            sums + row * width + shared_column + one, segments, sums_stride, one == 0
        )
        tl.store(shared_weights + row + one, sigmoid(gate))
    real = ids < experts
    logits = sum_segments(sums + row * width + ids, segments, sums_stride, real)
    if softcap != 0:
        logits = softcap * (1 - 2 / (tl.exp(2 * logits / softcap) + 1))
    if SIGMOID:
        scores = sigmoid(logits)
    else:
        logits = tl.where(real, logits, float("-inf"))
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    ranking = scores + tl.load(bias + ids, real, 0.0)
    # Even a row of NaNs must choose distinct experts that exist.
    ranking = tl.where(real, tl.where(ranking > -1e30, ranking, -1e30), float("-inf"))
    ranks = tl.full((EXPERTS,), -1, tl.int32)
    for rank in range(top_k):
        best = ids == tl.min(tl.where(ranking == tl.max(ranking), ids, EXPERTS))
        ranks = tl.where(best, rank, ranks)
        ranking = tl.where(best, float("-inf"), ranking)
    chosen, choices = ranks >= 0, row * top_k + ranks
    if NORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0))
    tl.store(groups.weights + choices, scores * scale, chosen)
    tl.store(groups.experts + choices, ids, chosen)
    # The order of an expert's members varies from run to run, and changes no result.
    places = tl.atomic_add(groups.counts + ids, 1, chosen, "relaxed")
    tl.store(groups.members + ids * rows + places, choices, chosen)
    tl.atomic_add(routed_rows + ids, 1, chosen, "relaxed")
    firsts = tl.sum((chosen & (places == 0)).to(tl.int64))
    tl.atomic_add(experts_read, firsts, firsts > 0, "relaxed")
