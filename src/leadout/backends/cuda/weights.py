"""Repacking matrices for the kernels.

A matrix is padded with zeros to multiples of 128 and cut into tiles of 64 outputs (a panel) by 128
inputs (a step). A tile is contiguous and a panel's tiles follow each other, so a program reads one
stream. Scales are tiled alike. Within a tile, codes are in the order in which a warp's lanes hand
them to the tensor cores, so a lane fetches 16 bytes at once and exchanges nothing.
`ggml_tiles` lays out affine codes, and the types that have no `BlockMatrix` of their size.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from leadout.backends.coding import AFFINE_KINDS, Coding, coding_of
from leadout.backends.cuda.ggml_tiles import (
    affine_constants,
    affine_tiles,
    ggml_constants,
    ggml_table,
    ggml_tiles,
)
from leadout.backends.cuda.kernels import dequantize
from leadout.backends.cuda.sizes import LANE, PANEL, STEP, kernel_scale_type, padded
from leadout.quant.formats import KEPT_FORMATS
from leadout.quant.matrices import AffineMatrix, BlockMatrix, FloatMatrix, GgmlMatrix, Matrix


class Tensors(NamedTuple):
    """Each has panels as its first dimension."""

    codes: Tensor
    scales: Tensor | None
    offsets: Tensor | None
    factors: Tensor  # of a panel's sums


class Argument(NamedTuple):
    """A matrix as the kernels take it."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor
    factors: Tensor
    table: Tensor
    # Where the first three start among an expert's bytes.
    codes_at: int
    scales_at: int
    offsets_at: int


@dataclass(frozen=True)
class Packed:
    """One matrix, several side by side, or the same matrix of each expert.

    Experts have their own addresses. Their codes, scales and offsets here only give the types.
    """

    coding: Coding
    run: int
    tensors: Tensors
    input_scales: Tensor | None  # of each expert
    experts: int = 1
    table: Tensor | None = None  # of a ggml type, or for W4A4 the block that each lane decodes
    starts: tuple[int, ...] = (0, 0, 0)

    @property
    def panels(self) -> int:
        return len(self.tensors.factors) // self.experts

    @property
    def steps(self) -> int:
        return self.tensors.codes.shape[1]

    @property
    def width(self) -> int:
        """Outputs, with their padding."""
        return self.panels * PANEL

    @functools.cached_property
    def constants(self) -> tuple[object, ...]:
        """The kernels' CODING."""
        coding = self.coding
        if format := KEPT_FORMATS.get(coding.kind):
            common = format.name, format.block, self.run, False, format.offsets
            return *common, *ggml_constants(format)
        if bits := AFFINE_KINDS.get(coding.kind):
            common = "offset" if coding.offsets else "zero point", LANE, self.run, False, True
            return *common, *affine_constants(bits, coding.block)
        return coding.kind, coding.block, self.run, coding.w4a4, coding.offsets

    @functools.cached_property
    def argument(self) -> Argument:
        """With unused tensors for the absent ones: Triton 3.6 fails on a None in a tuple."""
        parts = (
            self.tensors.factors if each is None else each for each in (*self.tensors, self.table)
        )
        return Argument._make((*parts, *self.starts))

    @property
    def parts(self) -> list[Tensor]:
        """The bytes of its codes, scales and offsets."""
        return [each.flatten().view(torch.uint8) for each in self.tensors[:3] if each is not None]

    def after(self, outputs: int) -> "Packed":
        """A view without the first outputs. Factors are copied, which keeps them aligned."""
        codes, scales, offsets, factors = (
            None if each is None else each[outputs // PANEL :] for each in self.tensors
        )
        assert codes is not None and factors is not None
        return replace(self, tensors=Tensors(codes, scales, offsets, factors.clone()))

    def repeated(self, experts: int, start: int) -> "Packed":
        """For experts that have its parts from byte `start` on. `put` fills in the rest."""
        weights = self.tensors[:3]
        sizes = (0 if each is None else each.nbytes for each in weights[:2])
        types = (None if each is None else each.new_empty(1, self.steps) for each in weights)
        return replace(
            self,
            tensors=Tensors._make((*types, self.tensors.factors.new_empty(experts * self.panels))),
            input_scales=None
            if self.input_scales is None
            else self.input_scales.new_empty(experts),
            experts=experts,
            starts=tuple(itertools.accumulate(sizes, initial=start)),
        )

    def put(self, expert: int, matrix: "Packed") -> None:
        self.tensors.factors.view(self.experts, -1)[expert] = matrix.tensors.factors
        if self.input_scales is not None and matrix.input_scales is not None:
            self.input_scales[expert : expert + 1] = matrix.input_scales


def pack(matrix: Matrix, place: torch.device, run: int) -> Packed:
    """`run` is how many consecutive inputs a lane holds in this compiler's products."""
    coding, panels = coding_of(matrix), padded(matrix.shape[0]) // PANEL
    if isinstance(matrix, GgmlMatrix):
        format = KEPT_FORMATS[matrix.kind]
        factors = torch.full((panels,), float(format.unit), device=place)
        tiles = Tensors(ggml_tiles(matrix, place), None, None, factors)
        return Packed(coding, run, tiles, None, table=ggml_table(format, place))
    if isinstance(matrix, AffineMatrix):
        words, factor = affine_tiles(matrix, place)
        tiles = Tensors(words, None, None, torch.full((panels,), factor, device=place))
        # The kernels get FP16 either way.
        return Packed(
            coding._replace(scale_type=torch.float16),
            run,
            tiles,
            None,
            table=ggml_table(None, place),
        )
    if isinstance(matrix, FloatMatrix):
        values = _tiles(matrix.values.detach().to(place).bfloat16(), STEP)
        return Packed(
            coding, run, Tensors(values, None, None, torch.ones(panels, device=place)), None
        )

    def per_block(values: Tensor) -> Tensor:
        values = values.to(place)
        if coding.kind == "nvfp4":
            return _tiles(values.view(torch.uint8), STEP // coding.block).view(torch.int16)
        values = values.to(kernel_scale_type(coding))
        if matrix.block > coding.block:
            values = values.repeat_interleave(matrix.block // coding.block, 1)
        return _tiles(values, STEP // coding.block)

    gain = dequantize.NVFP4_GAIN.value if coding.kind == "nvfp4" else 1
    tensors = Tensors(
        _words(matrix, place, run),
        per_block(matrix.block_scales),
        None if matrix.offsets is None else per_block(matrix.offsets),
        torch.full((panels,), matrix.scale * gain, device=place),
    )
    if not (scale := matrix.input_scale):
        return Packed(coding, run, tensors, None)
    blocks = torch.arange(4, dtype=torch.int32, device=place) // 2
    return Packed(coding, run, tensors, torch.full((1,), scale, device=place), table=blocks)


def side_by_side(matrices: Sequence[Packed]) -> Packed:
    """They must have one coding and one input scale."""
    if len(matrices) == 1:
        return matrices[0]
    fields = zip(*(matrix.tensors for matrix in matrices), strict=True)
    joined = (None if parts[0] is None else torch.cat(parts) for parts in fields)
    return replace(matrices[0], tensors=Tensors._make(joined))


def _tiles(values: Tensor, per_step: int) -> Tensor:
    """A copy, as [panels, steps, PANEL, per_step]."""
    outputs, columns = values.shape
    if outputs % STEP or columns % per_step:
        values = torch.nn.functional.pad(values, (0, -columns % per_step, 0, -outputs % STEP))
    tiles = values.reshape(len(values) // PANEL, PANEL, -1, per_step).transpose(1, 2)
    return tiles.clone(memory_format=torch.contiguous_format)


def _words(matrix: BlockMatrix, place: torch.device, run: int) -> Tensor:
    codes = matrix.codes.to(place).view(torch.uint8)
    fields = 4 * matrix.shape[1] // codes.shape[1]
    if matrix.precision == "8bit":
        codes = codes ^ 0x80  # unsigned
    codes = _tiles(codes, 4 * STEP // fields)
    shape = (*codes.shape[:3], -1)
    if fields == 8:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    if matrix.input_scale is None:
        # Of 4 * fields consecutive inputs, four words take turns to hold `run`.
        codes = codes.view(-1, fields // run, 4, run).transpose(1, 2)
    if fields == 8:
        # A pair of inputs sits at the same place in a word's two halves.
        nibbles = codes.reshape(-1, 2, 2, 2).permute(0, 3, 1, 2)
        codes = nibbles[..., 0] | nibbles[..., 1] << 4
    words = codes.contiguous().view(shape).view(torch.int32)
    # A lane has every fourth word of two outputs that are 8 apart; see `by_output`.
    lanes = words.view(-1, 2, 8, words.shape[3] // 8, 2, 4).permute(0, 3, 2, 5, 4, 1)
    return lanes.contiguous().view(words.shape)
