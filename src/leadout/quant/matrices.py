"""Weight matrices in memory, as [outputs, inputs] in a checkpoint's own row-major layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from leadout.quant.bits import unpack_bits
from leadout.quant.formats import AFFINE_GROUPS, CODE_BITS, E2M1_VALUES, GGML_FORMATS, Precision
from leadout.quant.widening import widen

# A range of them, or their numbers.
Rows = slice | Tensor
# Rows are widened this many bytes at a time, so that the temporaries stay in the cache.
_CHUNK_BYTES = 2**19


@dataclass(frozen=True)
class FloatMatrix:
    values: Tensor  # BF16, FP16 or FP32

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def part(self, outputs: Rows, inputs: slice) -> "FloatMatrix":
        return FloatMatrix(self.values[outputs, inputs])

    def copy_to(self, device: torch.device) -> "FloatMatrix":
        return FloatMatrix(self.values.to(device, copy=True))

    def dequantize(self) -> Tensor:
        return self.values.float()


@dataclass(frozen=True)
class BlockMatrix:
    """weight = (value of its code * scale of its block + offset of its block) * `scale`.

    Two 4-bit codes share a byte, the earlier in the low nibble. A block is consecutive weights of
    one row; its length follows from the shapes.

    | Precision | Value of a code | Scales | Block | Offsets |
    | nvfp4 | E2M1 | E4M3 | 16 | no |
    | 8bit | int8 | FP16 or FP32 | 16 or 32 | optional |
    | int4 | the nibble less 8 | FP16 or FP32 | 32 | optional |
    | fp8 | E4M3 | FP32 or E8M0 | a multiple of 32 | no |
    """

    precision: Precision
    codes: Tensor
    block_scales: Tensor
    scale: float = 1.0
    # In the shape and type of `block_scales`.
    offsets: Tensor | None = None
    # With it, the input is rounded to NVFP4 too (W4A4). It is 2688 / the input's calibrated peak.
    input_scale: float | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * self._per_byte

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.block_scales.nbytes * (1 + (self.offsets is not None))

    @property
    def block(self) -> int:
        return self.shape[1] // self.block_scales.shape[1]

    @property
    def _per_byte(self) -> int:
        return 8 // CODE_BITS[self.precision]

    def part(self, outputs: Rows, inputs: slice) -> "BlockMatrix":
        """`inputs` must begin and end on a multiple of 32, or on a block's edge."""
        start, stop, _ = inputs.indices(self.shape[1])
        if (block := math.gcd(start, stop, self.block)) < self.block and self.precision == "fp8":
            scales = self.block_scales.repeat_interleave(self.block // block, 1)
            return replace(self, block_scales=scales).part(outputs, inputs)
        assert start % self.block == 0 and stop % self.block == 0
        blocks = slice(start // self.block, stop // self.block)
        return replace(
            self,
            codes=self.codes[outputs, start // self._per_byte : stop // self._per_byte],
            block_scales=self.block_scales[outputs, blocks],
            offsets=None if self.offsets is None else self.offsets[outputs, blocks],
        )

    def copy_to(self, device: torch.device) -> "BlockMatrix":
        return replace(
            self,
            codes=self.codes.to(device, copy=True),
            block_scales=self.block_scales.to(device, copy=True),
            offsets=None if self.offsets is None else self.offsets.to(device, copy=True),
        )

    def dequantize(self) -> Tensor:
        if self.precision == "nvfp4":
            sizes = torch.tensor(E2M1_VALUES, device=self.codes.device)
            signed = torch.cat([sizes, -sizes])
            pairs = torch.cartesian_prod(signed, signed).flip(1)  # by byte: low nibble, high nibble
            values = torch.nn.functional.embedding(self.codes.int(), pairs)
        elif self.precision == "int4":
            values = torch.stack([self.codes & 15, self.codes >> 4], -1).float().sub_(8)
        else:
            values = self.codes.float()
        blocks = values.view(*self.block_scales.shape, self.block)
        blocks.mul_(self.block_scales.float()[..., None])
        if self.offsets is not None:
            blocks.add_(self.offsets.float()[..., None])
        return blocks.mul_(self.scale).flatten(1)


@dataclass(frozen=True)
class GgmlMatrix:
    """ggml's blocks, byte for byte. Widened, they may be much larger."""

    # A key of `GGML_FORMATS`.
    kind: str
    # uint8 [outputs, blocks * their bytes]. It may be strided.
    blocks: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.blocks.shape[0], GGML_FORMATS[self.kind].weights_in(self.blocks.shape[1])

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes

    def widened(self) -> BlockMatrix:
        """The same weights, on the same device."""
        format, rows = GGML_FORMATS[self.kind], self.blocks
        step, wholes = max(_CHUNK_BYTES // rows.shape[1], 1), list[Tensor]()
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            decoded = widen(format, chunk.reshape(-1, format.stored_bytes))
            parts = [part.reshape(len(chunk), -1) for part in decoded]
            wholes = wholes or [part.new_empty(len(rows), part.shape[1]) for part in parts]
            for whole, part in zip(wholes, parts, strict=True):
                whole[start : start + step] = part
        offsets = wholes[2] if format.offsets else None
        return BlockMatrix(format.precision, wholes[0], wholes[1], offsets=offsets)

    def part(self, outputs: Rows, inputs: slice) -> "GgmlMatrix | BlockMatrix":
        format = GGML_FORMATS[self.kind]
        start, stop, _ = inputs.indices(self.shape[1])
        if start % format.stored_weights or stop % format.stored_weights:
            return self.widened().part(outputs, inputs)
        first, last = (at // format.stored_weights * format.stored_bytes for at in (start, stop))
        return GgmlMatrix(self.kind, self.blocks[outputs, first:last])

    def copy_to(self, device: torch.device) -> "GgmlMatrix":
        return GgmlMatrix(self.kind, self.blocks.to(device, copy=True))

    def dequantize(self) -> Tensor:
        return self.widened().dequantize()


@dataclass(frozen=True)
class AffineMatrix:
    """weight = scale * code + offset, or with zero points, scale * (code + offset).

    Codes are unsigned, and each group of a row's consecutive weights has a scale and an offset.
    """

    # One of `AFFINE_BITS`.
    bits: int
    # uint8 [outputs, bytes], as `pack_bits` gives them.
    codes: Tensor
    # BF16 or FP16 [outputs, groups]. The back ends take groups of one of `AFFINE_GROUPS`.
    scales: Tensor
    offsets: Tensor
    has_zero_points: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 8 // self.bits

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + 2 * self.scales.nbytes

    @property
    def group(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    def regrouped(self, group: int) -> "AffineMatrix":
        """The same weights in shorter groups."""
        if (repeats := self.group // group) == 1:
            return self
        scales, offsets = (x.repeat_interleave(repeats, 1) for x in (self.scales, self.offsets))
        return replace(self, scales=scales, offsets=offsets)

    def part(self, outputs: Rows, inputs: slice) -> "AffineMatrix":
        """`inputs` must begin and end on a multiple of 32."""
        start, stop, _ = inputs.indices(self.shape[1])
        cut = self.regrouped(group := math.gcd(start, stop, self.group))
        groups = slice(start // group, stop // group)
        return replace(
            self,
            codes=self.codes[outputs, start * self.bits // 8 : stop * self.bits // 8],
            scales=cut.scales[outputs, groups],
            offsets=cut.offsets[outputs, groups],
        )

    def copy_to(self, device: torch.device) -> "AffineMatrix":
        codes, scales, offsets = (
            each.to(device, copy=True) for each in (self.codes, self.scales, self.offsets)
        )
        return replace(self, codes=codes, scales=scales, offsets=offsets)

    def in_halves(self) -> tuple[Tensor, float]:
        """FP16 [outputs, groups, a scale and an offset], and a factor of all the weights."""
        pairs = torch.stack([self.scales, self.offsets], -1)
        if pairs.dtype == torch.float16:
            return pairs, 1.0
        scaled = pairs[..., :1] if self.has_zero_points else pairs
        scaled /= (factor := half_range_factor(scaled))
        return pairs.half(), factor

    def plain_offsets(self) -> Tensor:
        """FP32, to be added to a scaled code."""
        return self.offsets.float() * (self.scales.float() if self.has_zero_points else 1)

    def widened(self) -> BlockMatrix:
        cut = self.regrouped(min(AFFINE_GROUPS))
        scales, offsets = cut.scales.float(), cut.plain_offsets()
        if self.bits == 4:
            return BlockMatrix("int4", self.codes, scales, offsets=offsets + 8 * scales)
        middle = 2 ** (self.bits - 1)
        codes = (unpack_bits(self.codes, self.bits) - middle).view(torch.int8)  # bytes wrap
        return BlockMatrix("8bit", codes, scales, offsets=offsets + middle * scales)

    def dequantize(self) -> Tensor:
        codes = unpack_bits(self.codes, self.bits).float().view(*self.scales.shape, self.group)
        codes.mul_(self.scales.float()[..., None])
        return codes.add_(self.plain_offsets()[..., None]).flatten(1)


def half_range_factor(numbers: Tensor) -> float:
    """Divided by this power of two, 32 octaves of BF16 below their largest are exact in FP16."""
    return math.ldexp(1, max(math.frexp(float(numbers.abs().max()))[1] - 15, -126))


Matrix = FloatMatrix | BlockMatrix | GgmlMatrix | AffineMatrix


def joined_inputs(parts: Sequence[Matrix]) -> Matrix:
    """Ranges of one matrix's inputs, side by side. They must have been cut alike."""
    names = [name for name, value in vars(parts[0]).items() if isinstance(value, Tensor)]
    joined: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in parts], 1) for name in names
    }
    return replace(parts[0], **joined)
