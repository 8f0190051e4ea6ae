"""Launching matrix products: tiles, the sharing of sums, and what the compiler can do."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from leadout.backends.cuda.device import Card, Device, power_of_two
from leadout.backends.cuda.kernels.fp4 import fp4_product
from leadout.backends.cuda.kernels.product import product
from leadout.backends.cuda.kernels.quantize import inputs_to_nvfp4
from leadout.backends.cuda.kernels.rows import MOST_SEGMENTS
from leadout.backends.cuda.weights import PANEL, STEP, Packed, pack, padded, side_by_side
from leadout.checkpoints.formats import NVFP4_BLOCK, BlockMatrix, Matrix


class Groups(NamedTuple):
    """A round's routing. Choice `row * top_k + rank` is one row's use of one expert."""

    counts: Tensor  # of each expert's choices
    members: Tensor  # [experts, rows]: those choices
    experts: Tensor  # of each choice
    weights: Tensor  # of each choice


class Tile(NamedTuple):
    outputs: int
    rows: int
    warps: int


# All use the same matrix instruction on a given card.
_SMALL, _MEDIUM = Tile(64, 16, 4), Tile(64, 32, 4)
_LARGE = (Tile(128, 128, 8), Tile(128, 64, 8), _MEDIUM)
_FP4 = Tile(128, 128, 8)
_QUANTIZED_BLOCKS = 64


def expert_block(experts: int) -> int:
    """The kernels' EXPERTS. Nearly every model gets the same, and so the same binaries."""
    return max(power_of_two(experts), 256)


def multiply(
    device: Device,
    source: Tensor,
    matrix: Packed,
    out: Tensor,
    *,
    up: Packed | None = None,
    groups: Groups | None = None,
    segments: int = 1,
    scale: float = 1.0,
) -> Any:
    """Writes `source` (BF16) times `matrix`, or with `up` SwiGLU, to `out`'s first columns.

    With `groups`, `out` has a row for each choice, and `source` one for each row or each choice.
    With few rows it has a sum for each of the `segments`, which the reader adds up in order.
    """
    rows = groups.members.shape[1] if groups else len(source)
    few = rows <= device.card.few_rows
    if matrix.coding.w4a4 and not few:
        compiled = _multiply_fp4(device, source, matrix, out, groups, scale, gated=False)
        return _multiply_fp4(device, source, up, out, groups, 1.0, gated=True) if up else compiled
    if groups:
        each = len(groups.experts) / matrix.experts
        tiles = [_SMALL] if each <= 8 or rows <= 16 else [_MEDIUM] if each <= 32 else _LARGE
    else:
        tiles = [_SMALL] if rows <= 16 else [_MEDIUM] if few else _LARGE
    tile, depth, stages = _fit(device.card, tiles, [matrix, up] if up else [matrix])
    split = bool(groups) or few
    return device.launch(
        product,
        (_programs(tile, matrix, rows, groups), segments if split else 1),
        *(
            source,
            source.shape[1],
            matrix.argument,
            up and up.argument,
            out,
            out.stride(-2),
            groups,
        ),
        *(rows, matrix.panels, matrix.experts, _share(source, groups), segments, scale),
        *(matrix.constants, up and up.constants, tile.outputs, tile.rows, depth),
        *(expert_block(matrix.experts), split and not up),
        warps=tile.warps,
        stages=stages,
    )


@dataclass(frozen=True)
class Projections:
    """Matrices with the same input, whose FP32 results stand side by side."""

    device: Device
    launches: Sequence[Packed]
    # Where each matrix's outputs start, and at last the width of all.
    columns: Sequence[int]
    segments: int

    @classmethod
    def bind(cls, device: Device, matrices: Sequence[Matrix], run: int) -> "Projections":
        packed = [(pack(matrix, device.place, run), matrix) for matrix in matrices]
        alike = itertools.groupby(
            packed, lambda pair: (pair[0].coding, getattr(pair[1], "input_scale", None))
        )
        launches = [side_by_side([each for each, _ in group]) for _, group in alike]
        columns = [0, *itertools.accumulate(padded(matrix.shape[0]) for matrix in matrices)]
        return cls(
            device, launches, columns, _segments(device.card, columns[-1], launches[0].steps)
        )

    def between(self, first: int, end: int) -> "Projections":
        """Some of the matrices, with the same sums. Later ones are left out where that is free."""
        start, stop, launches, at = self.columns[first], self.columns[end], [], 0
        for matrix in self.launches:
            if at + matrix.width > start and at < stop:
                launches.append(matrix.after(max(start - at, 0)))
            at += matrix.width
        columns = [column - start for column in self.columns[first:end]]
        width = sum(matrix.width for matrix in launches)
        return replace(self, launches=launches, columns=[*columns, width])

    def __call__(self, source: Tensor) -> Tensor:
        """[segments, rows, width], to be added in order."""
        parts = self.segments if len(source) <= self.device.card.few_rows else 1
        sums = self.device.empty(parts, len(source), self.columns[-1])

        def launch(matrices: Sequence[Packed], column: int) -> None:
            for matrix in matrices:
                multiply(self.device, source, matrix, sums[..., column:], segments=self.segments)
                column += matrix.width

        first, *others = self.launches
        if others:
            self.device.together(lambda: launch([first], 0), lambda: launch(others, first.width))
        else:
            launch([first], 0)
        return sums


def lane_run(device: Device) -> int:
    """How many consecutive inputs a lane holds. It differs between cards and Triton's releases.

    Any value gives the same results. The wrong one sends decoded weights through shared memory.
    """
    compiled = _probe(device, 1, None)
    return 4 if compiled and "kWidth = 4" in compiled.asm["ttgir"] else 2


def has_fp4_cores(device: Device) -> bool:
    """Whether Triton uses them here. Where it cannot, it fails, or emulates them silently."""
    if device.card.capability == (12, 1) and triton.__version__.startswith("3.6."):
        return False  # its compiler would fail, and print pages about it
    try:
        compiled = _probe(device, device.card.few_rows + 1, 1.0)
    except (RuntimeError, triton.TritonError):
        return False
    return not compiled or bool(re.search(r"mma\S*kind::mxf4nvf4", compiled.asm["ptx"]))


def _probe(device: Device, rows: int, input_scale: float | None) -> Any:
    codes = torch.zeros(STEP, STEP // 2, dtype=torch.uint8)
    scales = torch.zeros(STEP, STEP // NVFP4_BLOCK).to(torch.float8_e4m3fn)
    matrix = pack(BlockMatrix("nvfp4", codes, scales, input_scale=input_scale), device.place, 2)
    source = device.empty(rows, STEP, dtype=torch.bfloat16).zero_()
    return multiply(device, source, matrix, device.empty(rows, STEP))


def _segments(card: Card, outputs: int, steps: int) -> int:
    """The fewest that give each multiprocessor two programs at one row, or else the most."""
    possible = [n for n in range(1, MOST_SEGMENTS.value + 1) if steps % n == 0 and steps >= 2 * n]
    enough = (n for n in possible if n * outputs // PANEL >= 2 * card.multiprocessors)
    return next(enough, max(possible, default=1))


def _fit(card: Card, tiles: Sequence[Tile], matrices: Sequence[Packed]) -> tuple[Tile, int, int]:
    """The first tile whose loads can run ahead in shared memory, its depth, and Triton's stages."""
    depth = STEP // 2 if all(matrix.coding.kind == "bf16" for matrix in matrices) else STEP
    weight_bytes = sum(matrix.coding.step_bytes for matrix in matrices)
    # Asynchronous matrix instructions hold one more stage while they read it.
    held = card.capability[0] in (9, 10, 11)
    for tile in tiles:
        stage = (tile.outputs * weight_bytes + tile.rows * 2 * STEP) * depth // STEP
        if 2 * stage <= card.shared_bytes:
            break
    # Two of the smaller tiles should share a multiprocessor.
    room = card.shared_bytes // (1 if tile.warps > 4 else 2) - 1024
    buffers = min(max(room // stage, 2), 4, card.shared_bytes // stage)
    return tile, depth, buffers + (not held)


def _share(source: Tensor, groups: Groups | None) -> int:
    return len(groups.experts) // len(source) if groups else 1


def _programs(tile: Tile, matrix: Packed, rows: int, groups: Groups | None) -> int:
    """For experts, enough for any routing."""
    slots = -(-rows // tile.rows)
    if groups:
        choices = len(groups.experts)
        used = min(matrix.experts, choices)
        slots = min(used * slots, (choices + used * (tile.rows - 1)) // tile.rows)
    return slots * matrix.width // tile.outputs


def _multiply_fp4(
    device: Device,
    source: Tensor,
    matrix: Packed,
    out: Tensor,
    groups: Groups | None,
    scale: float,
    *,
    gated: bool,
) -> Any:
    """Each choice's input is rounded with its own expert's scale."""
    rows, count = (groups.members.shape[1], len(groups.experts)) if groups else (len(source),) * 2
    blocks = matrix.steps * STEP // NVFP4_BLOCK
    words = device.empty(count, 2 * blocks, dtype=torch.int32)
    scales = device.empty(count, blocks, dtype=torch.uint8)
    device.launch(
        inputs_to_nvfp4,
        (count, -(-blocks // _QUANTIZED_BLOCKS)),
        *(source, source.shape[1], matrix.input_scales, groups and groups.experts),
        *(_share(source, groups), words, scales, _QUANTIZED_BLOCKS),
    )
    assert matrix.tensors.scales is not None
    tensors = matrix.argument._replace(scales=matrix.tensors.scales.view(torch.float8_e4m3fn))
    return device.launch(
        fp4_product,
        (_programs(_FP4, matrix, rows, groups),),
        *(words.view(torch.uint8), scales.view(torch.float8_e4m3fn), matrix.steps, tensors),
        *(matrix.input_scales, out, out.stride(-2), groups, rows, matrix.panels, matrix.experts),
        *(scale, gated, _FP4.outputs, _FP4.rows, expert_block(matrix.experts)),
        warps=_FP4.warps,
        stages=4,
    )
