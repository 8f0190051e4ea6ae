"""Weight matrices in memory, as [outputs, inputs] in a checkpoint's own row-major layout."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from leadout.quant.ggml import BLOCK_TYPES

NVFP4_BLOCK = 16
INT8_BLOCK = 32
E4M3_MAX = 448.0
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# What a floating-point matrix can be converted to.
Precision = Literal["nvfp4", "8bit"]
Coding = Literal["nvfp4", "8bit", "int4", "fp8"]
KQuant = Literal["q4_k", "q5_k", "q6_k"]
K_QUANTS: tuple[KQuant, ...] = ("q4_k", "q5_k", "q6_k")


@dataclass(frozen=True)
class FloatMatrix:
    values: Tensor  # BF16, FP16 or FP32

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def part(self, outputs: slice, inputs: slice) -> "FloatMatrix":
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

    | Coding | Value of a code | Scales | Block | Offsets |
    | nvfp4 | E2M1 | E4M3 | 16 | no |
    | 8bit | int8 | FP16 or FP32 | 16 or 32 | optional |
    | int4 | the nibble less 8 | FP16 or FP32 | 32 | optional |
    | fp8 | E4M3 | FP32 | a multiple of 32 | no |
    """

    precision: Coding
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
        return 2 if self.precision in ("nvfp4", "int4") else 1

    def part(self, outputs: slice, inputs: slice) -> "BlockMatrix":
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
class KQuantMatrix:
    """ggml's super-blocks of 256 weights, byte for byte. Widened, they are up to 82% larger."""

    kind: KQuant
    # uint8 [outputs, super-blocks * their bytes]. It may be strided.
    blocks: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        block = BLOCK_TYPES[self.kind]
        return self.blocks.shape[0], self.blocks.shape[1] // block.nbytes * block.weights

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes

    def widened(self) -> BlockMatrix:
        """The same weights with FP32 scales, on the same device."""
        block = BLOCK_TYPES[self.kind]
        codes, scales, *offsets = block.unpack(self.blocks)
        return BlockMatrix(block.coding, codes, scales, offsets=offsets[0] if offsets else None)

    def part(self, outputs: slice, inputs: slice) -> "KQuantMatrix | BlockMatrix":
        block = BLOCK_TYPES[self.kind]
        start, stop, _ = inputs.indices(self.shape[1])
        if start % block.weights or stop % block.weights:
            return self.widened().part(outputs, inputs)
        first, last = (edge // block.weights * block.nbytes for edge in (start, stop))
        return KQuantMatrix(self.kind, self.blocks[outputs, first:last])

    def copy_to(self, device: torch.device) -> "KQuantMatrix":
        return KQuantMatrix(self.kind, self.blocks.to(device, copy=True))

    def dequantize(self) -> Tensor:
        return self.widened().dequantize()


Matrix = FloatMatrix | BlockMatrix | KQuantMatrix
