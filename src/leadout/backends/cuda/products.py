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
from leadout.backends.cuda.sizes import PANEL, STEP, padded, step_bytes
from leadout.backends.cuda.weights import Packed, pack, side_by_side
from leadout.quant.formats import NVFP4_BLOCK
from leadout.quant.matrices import BlockMatrix, Matrix


class Groups(NamedTuple):
    """A round's routing. Choice `row * top_k + rank` is one row's use of one expert."""

    counts: Tensor  # of each expert's choices
    members: Tensor  # [experts, rows]: those choices
    experts: Tensor  # of each choice
    weights: Tensor  # of each choice
    addresses: Tensor  # of each expert


class Product(NamedTuple):
    """`source` (BF16) times `matrix`, or with `up` SwiGLU, into `out`'s first columns.

    With `groups`, `out` has a row for each choice, and `source` one for each row or each choice.
    With few rows it has a sum for each of the `segments`, which the reader adds up in order.
    """

    source: Tensor
    matrix: Packed
    out: Tensor
    up: Packed | None = None
    groups: Groups | None = None
    segments: int = 1
    scale: float = 1.0

    @property
    def rows(self) -> int:
        return self.groups.members.shape[1] if self.groups else len(self.source)

    @property
    def matrices(self) -> list[Packed]:
        return [self.matrix, self.up] if self.up else [self.matrix]

    @property
    def share(self) -> int:
        """Consecutive choices that have the same row of the source."""
        return len(self.groups.experts) // len(self.source) if self.groups else 1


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


def multiply(device: Device, products: Sequence[Product]) -> None:
    """Independent products of the same rows. Of each two, only the first may be of experts.

    With few rows, two share a launch. A small one would leave most of the card idle by itself.
    """
    few = products[0].rows <= device.card.few_rows
    for index, each in enumerate(products):
        rider = products[index + 1] if index % 2 == 0 and index + 1 < len(products) else None
        if not few and each.matrix.coding.w4a4:
            _launch_fp4(device, each, gated=False)
            if each.up:
                _launch_fp4(device, each._replace(matrix=each.up, scale=1.0), gated=True)
        elif not few or index % 2 == 0:
            _launch(device, each, rider)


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
        sums, products = self.prepare(source)
        multiply(self.device, products)
        return sums

    def prepare(self, source: Tensor) -> tuple[Tensor, list[Product]]:
        """[segments, rows, width], to be added in order, and the products that will fill it."""
        parts = self.segments if len(source) <= self.device.card.few_rows else 1
        sums = self.device.empty(parts, len(source), self.columns[-1])
        starts = itertools.accumulate((matrix.width for matrix in self.launches), initial=0)
        return sums, [
            Product(source, matrix, sums[..., start:], segments=self.segments)
            for matrix, start in zip(self.launches, starts, strict=False)
        ]


def lane_run(device: Device) -> int:
    """How many consecutive inputs a lane holds. It differs between cards and Triton's releases.

    Any value gives the same results. The wrong one sends decoded weights through shared memory.
    """
    compiled = _launch(device, _probe(device, 1, None))
    return 4 if compiled and "kWidth = 4" in compiled.asm["ttgir"] else 2


def has_fp4_cores(device: Device) -> bool:
    """Whether Triton uses them here. Where it cannot, it fails, or emulates them silently."""
    if device.card.capability == (12, 1) and triton.__version__.startswith(("3.6.", "3.7.")):
        return False  # its compiler would fail, and print pages about it
    try:
        compiled = _launch_fp4(device, _probe(device, device.card.few_rows + 1, 1.0), gated=False)
    except (RuntimeError, triton.TritonError):
        return False
    return not compiled or bool(re.search(r"mma\S*kind::mxf4nvf4", compiled.asm["ptx"]))


def _probe(device: Device, rows: int, input_scale: float | None) -> Product:
    codes = torch.zeros(STEP, STEP // 2, dtype=torch.uint8)
    scales = torch.zeros(STEP, STEP // NVFP4_BLOCK).to(torch.float8_e4m3fn)
    matrix = pack(BlockMatrix("nvfp4", codes, scales, input_scale=input_scale), device.place, 2)
    source = device.empty(rows, STEP, dtype=torch.bfloat16).zero_()
    return Product(source, matrix, device.empty(rows, STEP))


def _launch(device: Device, main: Product, rider: Product | None = None) -> Any:
    """The rider is multiplied only if there are few rows."""
    card, rows, groups = device.card, main.rows, main.groups
    few = rows <= card.few_rows
    if groups:
        each = len(groups.experts) / main.matrix.experts
        small, medium = each <= 8 or rows <= 16, each <= 32 or few
    else:
        small, medium = rows <= 16, few
    tiles = [_SMALL] if small else [_MEDIUM] if medium else _LARGE
    tile = next((t for t in tiles if 2 * _stage_bytes(t, main) <= card.shared_bytes), tiles[-1])
    split = bool(groups) or few
    # A short prefill gives its rider no programs, and so runs the binary that rounds run.
    rider = rider if small or medium else None
    rider_programs = _programs(tile, rider) * rider.segments if rider and few else 0

    def start(fewer_stages: int) -> Any:
        operands, constants = _operands(main), _constants(card, tile, main, fewer_stages)
        return device.launch(
            product,
            (rider_programs + _programs(tile, main) * (main.segments if split else 1),),
            *operands,
            *(_operands(rider) if rider else [None] * len(operands)),
            *(rider_programs, groups, rows, main.matrix.experts, main.share),
            *constants,
            *(_constants(card, tile, rider, fewer_stages) if rider else [None] * len(constants)),
            *(tile.outputs, tile.rows, expert_block(main.matrix.experts), split),
            warps=tile.warps,
            greedy=any(matrix.table is not None for matrix in main.matrices),
        )

    return device.within_shared_memory(start)


def _operands(each: Product) -> tuple[object, ...]:
    source, matrix, out, up, _, segments, scale = each
    weights = matrix.argument, up and up.argument
    return source, source.shape[1], *weights, out, out.stride(-2), matrix.panels, segments, scale


def _segments(card: Card, outputs: int, steps: int) -> int:
    """The fewest that give each multiprocessor two programs at one row, or else the most."""
    possible = [n for n in range(1, MOST_SEGMENTS.value + 1) if steps % n == 0 and steps >= 2 * n]
    enough = (n for n in possible if n * outputs // PANEL >= 2 * card.multiprocessors)
    return next(enough, max(possible, default=1))


def _depth(each: Product) -> int:
    return STEP // 2 if all(matrix.coding.kind == "bf16" for matrix in each.matrices) else STEP


def _stage_bytes(tile: Tile, each: Product) -> int:
    weight_bytes = sum(step_bytes(matrix.coding) for matrix in each.matrices)
    return (tile.outputs * weight_bytes + tile.rows * 2 * STEP) * _depth(each) // STEP


def _constants(card: Card, tile: Tile, each: Product, fewer_stages: int) -> tuple[object, ...]:
    """The codings, the depth, and as many stages as let the loads run ahead in shared memory."""
    stage = _stage_bytes(tile, each)
    # Two of the smaller tiles should share a multiprocessor.
    room = card.shared_bytes // (1 if tile.warps > 4 else 2) - 1024
    buffers = min(max(room // stage, 2), 4, card.shared_bytes // stage)
    # Asynchronous matrix instructions hold one more stage while they read it.
    held = card.has_asynchronous_products
    stages = max(buffers + (not held) - fewer_stages, 1)
    return each.matrix.constants, each.matrices[-1].constants, _depth(each), stages


def _programs(tile: Tile, each: Product) -> int:
    """For one segment. For experts, enough for any routing."""
    slots = -(-each.rows // tile.rows)
    if each.groups:
        choices = len(each.groups.experts)
        used = min(each.matrix.experts, choices)
        slots = min(used * slots, (choices + used * (tile.rows - 1)) // tile.rows)
    return slots * each.matrix.width // tile.outputs


def _launch_fp4(device: Device, each: Product, *, gated: bool) -> Any:
    """Each choice's input is rounded with its own expert's scale."""
    source, matrix, out, _, groups, _, scale = each
    count, blocks = len(source) * each.share, matrix.steps * STEP // NVFP4_BLOCK
    words = device.empty(count, 2 * blocks, dtype=torch.int32)
    scales = device.empty(count, blocks, dtype=torch.uint8)
    device.launch(
        inputs_to_nvfp4,
        (count, -(-blocks // _QUANTIZED_BLOCKS)),
        *(source, source.shape[1], matrix.input_scales, groups and groups.experts),
        *(each.share, words, scales, _QUANTIZED_BLOCKS),
    )
    assert matrix.tensors.scales is not None
    tensors = matrix.argument._replace(scales=matrix.tensors.scales.view(torch.float8_e4m3fn))
    return device.launch(
        fp4_product,
        (_programs(_FP4, each),),
        *(words.view(torch.uint8), scales.view(torch.float8_e4m3fn), matrix.steps, tensors),
        *(matrix.input_scales, out, out.stride(-2), groups, each.rows, matrix.panels),
        *(matrix.experts, scale, gated, _FP4.outputs, _FP4.rows, expert_block(matrix.experts)),
        warps=_FP4.warps,
        stages=4,
    )
