# mypy: ignore-errors
"""Work on whole rows: the residual stream and its norms, and routing."""

import triton
import triton.language as tl

from leadout.backends.cuda.kernels.numbers import device_function, narrow, widen

MOST_SEGMENTS = tl.constexpr(8)


@device_function
def sum_segments(places, segments, stride, mask):
    """A product's result. Unrolled, so that the loads do not wait for each other."""
    total = tl.load(places, mask, 0.0)
    if segments > 1:
        for segment in tl.static_range(1, MOST_SEGMENTS):
            total += tl.load(places + segment * stride, tl.where(mask, segments, 0) > segment, 0.0)
    return total


@triton.jit(do_not_specialize=["segments"])
def update_rows(
    source,  # None, or rows; they are updated in place if there are sums or routed rows
    source_stride,
    picked,  # None, or the source row of each row
    source_scale,
    sums,  # None, or [segments, rows, padded width]
    segments,
    sums_stride,
    routed,  # None, or [rows * TOP_K, padded width]
    route_weights,
    update_scale,
    norm,  # None, or its weight
    epsilon,
    out,  # None, or where the rows go after the norm
    out_stride,
    counts,  # None, or the experts' counts, which are zeroed for the routing that follows
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    PADDED: tl.constexpr = (WIDTH + 127) // 128 * 128
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.full((BLOCK,), 0, tl.float32)
    if sums is not None:
        values = sum_segments(sums + row * PADDED + columns, segments, sums_stride, inside)
    for rank in tl.static_range(TOP_K):
        result = widen(tl.load(routed + (row * TOP_K + rank) * PADDED + columns, inside, 0.0))
        values += result * tl.load(route_weights + row * TOP_K + rank)
    if source is not None:
        source_row = row if picked is None else tl.load(picked + row).to(tl.int64)
        places = source + source_row * source_stride + columns
        values = widen(tl.load(places, inside, 0.0)) * source_scale + values * update_scale
        if sums is not None or routed is not None:
            tl.debug_barrier()  # in a narrow row, several threads have loaded the same value
            tl.store(places, values, inside)
    if norm is not None:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
        values *= tl.load(norm + columns, inside, 0.0)
    if out is not None:
        tl.store(out + row * out_stride + columns, narrow(values, out.dtype.element_ty), inside)
    if counts is not None:
        tl.store(counts + tl.arange(0, EXPERTS), 0, tl.full((EXPERTS,), 0, tl.int64) == row)


@triton.jit(do_not_specialize=["segments", "rows", "experts", "top_k"])
def route(
    sums,  # the router's logits, [segments, rows, width]
    segments,
    sums_stride,
    width,
    bias,
    live_rows,  # later rows are padding, and must not make an expert be read
    groups,
    experts_read,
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
    real = ids < experts
    logits = sum_segments(sums + row * width + ids, segments, sums_stride, real)
    if softcap != 0:
        logits = softcap * (1 - 2 / (tl.exp(2 * logits / softcap) + 1))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-logits))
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
    firsts = tl.sum((chosen & (places == 0)).to(tl.int64))
    tl.atomic_add(experts_read, firsts, firsts > 0, "relaxed")
