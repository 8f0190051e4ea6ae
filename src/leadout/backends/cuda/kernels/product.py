# mypy: ignore-errors
"""Rows times weights: one kernel for dense matrices and for experts, at any number of rows.

The weights are the left operand, so that each warp decodes only its own, and 16 rows fill a tile.
The inputs are summed in order within each of a matrix's segments, and then the segments in order:
either here, or, when programs share them, by the kernel that reads the result.

A small dense product may ride along as the first programs of a launch, with a coding of its own.
"""

import triton
import triton.language as tl

from leadout.backends.cuda.kernels.dequantize import decode_step, input_order, lane_span
from leadout.backends.cuda.kernels.numbers import (
    PANEL,
    STEP,
    at_address,
    device_function,
    dot,
    narrow,
    renamed,
)

# Row tiles of a dense product that run together, and so share the weights in the L2 cache.
_BAND = tl.constexpr(8)


@device_function
def _dense_tile(program, rows, tiles, ROWS: tl.constexpr):
    first = program // (_BAND * tiles) * _BAND
    height = tl.minimum((rows + ROWS - 1) // ROWS - first, _BAND)
    within = program % (_BAND * tiles)
    members = (first + within % height) * ROWS + tl.arange(0, ROWS)
    return within // height, members, members < rows


@device_function
def _expert_tile(program, groups, rows, tiles, experts, ROWS: tl.constexpr, EXPERTS: tl.constexpr):
    """This program's expert, which is `experts` or more if it has none, and its tile."""
    slot, ids = program // tiles, tl.arange(0, EXPERTS)
    counts = tl.load(groups.counts + ids, ids < experts, 0)
    slots = (counts + ROWS - 1) // ROWS
    earlier = tl.cumsum(slots, 0) <= slot
    # One sum gives both the number of earlier experts and that of their slots.
    both = tl.sum(tl.where(earlier, (slots.to(tl.int64) << 32) + 1, 0))
    expert = both.to(tl.int32)
    places = (slot - (both >> 32).to(tl.int32)) * ROWS + tl.arange(0, ROWS)
    present = places < tl.load(groups.counts + expert, expert < experts, 0)
    members = tl.load(groups.members + expert * rows + places, present, 0)
    return expert, program % tiles, members, present


@device_function
def find_tile(
    program, groups, rows, panels, experts,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """This program's expert, first panel, outputs, rows or choices, and which of those exist."""
    tiles = panels // (OUTPUTS // PANEL)
    if groups is None:
        expert = program * 0
        tile, members, present = _dense_tile(program, rows, tiles, ROWS)
    else:
        expert, tile, members, present = _expert_tile(
            program, groups, rows, tiles, experts, ROWS, EXPERTS
        )
    panel = tile * (OUTPUTS // PANEL)
    return expert, panel, tile * OUTPUTS + tl.arange(0, OUTPUTS), members, present


@device_function
def weights_of(matrix, groups, expert):
    """Its codes, scales, offsets and table. An expert's follow from its address."""
    if groups is None:
        weights = matrix.codes, matrix.scales, matrix.offsets, matrix.table
    else:
        address = tl.load(groups.addresses + expert)
        weights = (
            at_address(matrix.codes, address + matrix.codes_at),
            at_address(matrix.scales, address + matrix.scales_at),
            at_address(matrix.offsets, address + matrix.offsets_at),
            matrix.table,
        )
    return weights


@device_function
def swiglu(gates, ups):
    return gates / (1 + tl.exp(-gates)) * ups


@device_function
def _load_inputs(source, picked, width, step, CODING: tl.constexpr, DEPTH: tl.constexpr):
    columns = input_order(step * DEPTH + tl.arange(0, DEPTH), CODING)
    mask = (columns < width)[:, None] & (picked >= 0)[None, :]
    return tl.load(source + picked.to(tl.int64)[None, :] * width + columns[:, None], mask, 0.0)


@device_function
def _sum_steps(
    matrix, panel, steps, first, count, source, picked, width,
    CODING: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = picked.shape[0]
    begin, end = first * (STEP // DEPTH), (first + count) * (STEP // DEPTH)
    # A path around the loop would define the sums without a product. Hopper's assembler then
    # makes each `wgmma` wait for the one before.
    tl.assume(end > begin)
    if ROWS <= 16:
        total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
        for step in tl.range(begin, end, num_stages=STAGES):
            weights = decode_step(matrix, panel, steps, step, CODING, OUTPUTS, DEPTH)
            total = dot(weights, _load_inputs(source, picked, width, step, CODING, DEPTH), total)
    else:
        # Given one product, Triton would divide the rows among warps, which would then all decode
        # the same weights. Given two that share an operand, it divides the outputs.
        even_rows, odd_rows = tl.split(tl.reshape(picked, (ROWS // 2, 2)))
        even = tl.full((OUTPUTS, ROWS // 2), 0, tl.float32)
        odd = tl.full((OUTPUTS, ROWS // 2), 0, tl.float32)
        for step in tl.range(begin, end, num_stages=STAGES):
            weights = decode_step(matrix, panel, steps, step, CODING, OUTPUTS, DEPTH)
            even = dot(weights, _load_inputs(source, even_rows, width, step, CODING, DEPTH), even)
            if CODING[0] != "bf16":
                # Triton 3.8 would send one value's second use through shared memory.
                weights = renamed(weights)
            odd = dot(weights, _load_inputs(source, odd_rows, width, step, CODING, DEPTH), odd)
        total = tl.reshape(tl.join(even, odd), (OUTPUTS, ROWS))
    return total


@device_function
def _multiply_tile(
    program, source, width, matrix, up, out, out_width, groups, rows, panels, experts, share,
    segments, scale,
    CODING: tl.constexpr, UP_CODING: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, EXPERTS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    segment = program * 0
    if SPLIT and up is None:
        program, segment = program // segments, program % segments
    expert, panel, columns, members, present = find_tile(
        program, groups, rows, panels, experts, OUTPUTS, ROWS, EXPERTS
    )
    if expert < experts:
        picked = tl.where(present, members // share, -1)
        steps = (width + STEP - 1) // STEP
        count = steps // segments
        factor = tl.load(matrix.factors + expert * panels + panel) * scale
        own = weights_of(matrix, groups, expert)
        if up is not None:
            own_up = weights_of(up, groups, expert)
            gates = tl.full((OUTPUTS, ROWS), 0, tl.float32)
            ups = tl.full((OUTPUTS, ROWS), 0, tl.float32)
            tl.assume(steps * (STEP // DEPTH) > 0)
            for step in tl.range(steps * (STEP // DEPTH), num_stages=STAGES):
                inputs = _load_inputs(source, picked, width, step, CODING, DEPTH)
                weights = decode_step(own, panel, steps, step, CODING, OUTPUTS, DEPTH)
                gates = dot(weights, inputs, gates)
                if lane_span(UP_CODING) != lane_span(CODING):
                    inputs = _load_inputs(source, picked, width, step, UP_CODING, DEPTH)
                weights = decode_step(own_up, panel, steps, step, UP_CODING, OUTPUTS, DEPTH)
                ups = dot(weights, inputs, ups)
            total = swiglu(gates * factor, ups * tl.load(up.factors + expert * panels + panel))
        elif SPLIT:
            total = factor * _sum_steps(
                own, panel, steps, segment * count, count, source, picked, width,
                CODING, OUTPUTS, DEPTH, STAGES,
            )  # fmt: skip
        else:
            total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
            for first in range(0, steps, count):
                total += factor * _sum_steps(
                    own, panel, steps, first, count, source, picked, width,
                    CODING, OUTPUTS, DEPTH, STAGES,
                )  # fmt: skip
        places = (members + segment * rows).to(tl.int64)[None, :] * out_width + columns[:, None]
        tl.store(out + places, narrow(total, out.dtype.element_ty), present[None, :])


@triton.jit(
    do_not_specialize=[
        *("rows", "panels", "segments", "experts", "share"),
        *("rider_panels", "rider_segments", "rider_programs"),
    ]
)
def product(
    source,  # BF16 [source rows, width]
    width,
    matrix,
    up,  # None, or a second matrix: the result is then silu(first product) * second product
    out,  # [1 or segments, rows or choices, out_width]
    out_width,
    panels,  # of one expert
    segments,
    scale,
    rider_source,  # None, or these nine are the same again for a dense product
    rider_width,
    rider_matrix,
    rider_up,
    rider_out,
    rider_out_width,
    rider_panels,
    rider_segments,
    rider_scale,
    rider_programs,
    groups,  # None, or the choices of each expert
    rows,
    experts,
    share,  # consecutive choices that have the same source row
    CODING: tl.constexpr,
    UP_CODING: tl.constexpr,
    DEPTH: tl.constexpr,  # the inputs of one step
    STAGES: tl.constexpr,
    RIDER_CODING: tl.constexpr,
    RIDER_UP_CODING: tl.constexpr,
    RIDER_DEPTH: tl.constexpr,
    RIDER_STAGES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SPLIT: tl.constexpr,  # whether each segment has a program of its own
):
    program = tl.program_id(0)
    if rider_source is not None:
        if program < rider_programs:
            _multiply_tile(
                program, rider_source, rider_width, rider_matrix, rider_up, rider_out,
                rider_out_width, None, rows, rider_panels, 1, 1, rider_segments, rider_scale,
                RIDER_CODING, RIDER_UP_CODING, RIDER_DEPTH, RIDER_STAGES,
                OUTPUTS, ROWS, EXPERTS, SPLIT,
            )  # fmt: skip
            return
        program -= rider_programs
    _multiply_tile(
        program, source, width, matrix, up, out, out_width, groups, rows, panels, experts, share,
        segments, scale, CODING, UP_CODING, DEPTH, STAGES, OUTPUTS, ROWS, EXPERTS, SPLIT,
    )  # fmt: skip
