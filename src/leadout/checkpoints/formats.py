"""Weight matrices in memory, as [outputs, inputs] in a checkpoint's own row-major layout."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

NVFP4_BLOCK = 16
INT8_BLOCK = 32
E4M3_MAX = 448.0
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

Precision = Literal["nvfp4", "8bit"]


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
    """weight = value of its code * scale of its block * `scale`.

    NVFP4 has two E2M1 codes a byte, the earlier in the low nibble, and an E4M3 scale for 16
    weights. 8bit has int8 codes and an FP16 scale for 32.
    """

    precision: Precision
    codes: Tensor
    block_scales: Tensor
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.block_scales.shape[1] * self._block

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.block_scales.nbytes

    @property
    def _block(self) -> int:
        return NVFP4_BLOCK if self.precision == "nvfp4" else INT8_BLOCK

    def part(self, outputs: slice, inputs: slice) -> "BlockMatrix":
        """`inputs` must begin and end on a block's edge."""
        start, stop, _ = inputs.indices(self.shape[1])
        assert start % self._block == 0 and stop % self._block == 0
        per_byte = self.shape[1] // self.codes.shape[1]
        return replace(
            self,
            codes=self.codes[outputs, start // per_byte : stop // per_byte],
            block_scales=self.block_scales[outputs, start // self._block : stop // self._block],
        )

    def copy_to(self, device: torch.device) -> "BlockMatrix":
        return replace(
            self,
            codes=self.codes.to(device, copy=True),
            block_scales=self.block_scales.to(device, copy=True),
        )

    def dequantize(self) -> Tensor:
        if self.precision == "nvfp4":
            sizes = torch.tensor(E2M1_VALUES, device=self.codes.device)
            signed = torch.cat([sizes, -sizes])
            pairs = torch.cartesian_prod(signed, signed).flip(1)  # by byte: low nibble, high nibble
            values = torch.nn.functional.embedding(self.codes.int(), pairs)
        else:
            values = self.codes.float()
        blocks = values.view(*self.block_scales.shape, self._block)
        return blocks.mul_(self.block_scales.float()[..., None]).mul_(self.scale).flatten(1)


Matrix = FloatMatrix | BlockMatrix
