"""Random weights in a given coding, for the self-check and for timing a card."""

import math
import random
from typing import cast

import torch

from leadout.backends.coding import AFFINE_KINDS, Coding
from leadout.backends.interface import Mlp, Norm
from leadout.quant.formats import CODE_BITS, KEPT_FORMATS, KeptFormat, Precision
from leadout.quant.matrices import AffineMatrix, BlockMatrix, FloatMatrix, GgmlMatrix, Matrix

# About the root mean square of a coding's random values.
_SIZES = {"nvfp4": 3, "int4": 4.6, "8bit": 74, "fp8": 64}
# Inputs of up to 16 are not clipped.
_INPUT_SCALES = (96, 160)


class Samples:
    """The same ones in every run. A matrix keeps the size of its input."""

    def __init__(
        self, device: torch.device | None = None, *, seed: int = 0, input_scales: bool = True
    ) -> None:
        """Without `input_scales`, a coding for W4A4 gives the same weights with 16-bit inputs."""
        self._device = device
        # Tensors on the meta device have shapes and no values.
        has_values = device is None or device.type != "meta"
        self._generator = torch.Generator(device).manual_seed(seed) if has_values else None
        self._random = random.Random(seed) if input_scales else None

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device)

    def norm(self, width: int) -> Norm:
        return Norm(1 + 0.3 * self.normal(width), 1e-6)

    def matrix(self, coding: Coding, outputs: int, inputs: int) -> Matrix:
        if coding.kind == "bf16":
            return FloatMatrix((self.normal(outputs, inputs) * inputs**-0.5).bfloat16())
        if format := KEPT_FORMATS.get(coding.kind):
            return self._ggml(format, outputs, inputs)
        if coding.kind in AFFINE_KINDS:
            return self._affine(coding, outputs, inputs)
        blocks, size = (outputs, inputs // math.gcd(inputs, coding.block)), _SIZES[coding.kind]
        if coding.kind == "fp8":
            codes = (self.normal(outputs, inputs) * size).clamp(-448, 448).to(torch.float8_e4m3fn)
        else:
            shape = outputs, inputs * CODE_BITS[coding.kind] // 8
            codes = torch.empty(shape, dtype=torch.uint8, device=self._device)
            codes.random_(generator=self._generator)
        offsets = (self.normal(*blocks) * size / 4).to(coding.scale_type)
        return BlockMatrix(
            cast(Precision, coding.kind),
            codes.view(torch.int8) if coding.kind == "8bit" else codes,
            self.normal(*blocks).abs().to(coding.scale_type),
            inputs**-0.5 / size,
            offsets if coding.offsets else None,
            self._random.uniform(*_INPUT_SCALES) if coding.w4a4 and self._random else None,
        )

    def mlp(self, codings: tuple[Coding, ...], width: int, inner: int) -> Mlp:
        gate, up, down = codings
        return Mlp(
            self.matrix(gate, inner, width),
            self.matrix(up, inner, width),
            self.matrix(down, width, inner),
        )

    def _affine(self, coding: Coding, outputs: int, inputs: int) -> AffineMatrix:
        bits, groups = AFFINE_KINDS[coding.kind], (outputs, inputs // coding.block)
        codes = torch.empty(outputs, inputs * bits // 8, dtype=torch.uint8, device=self._device)
        codes.random_(generator=self._generator)
        scales = self.normal(*groups) * 3 * inputs**-0.5 / 2**bits
        offsets = -(2**bits * (0.5 + self.normal(*groups) / 8)).round().clamp(0, 2**bits - 1)
        numbers = scales, offsets * scales if coding.offsets else offsets
        scales, offsets = (each.to(coding.scale_type) for each in numbers)
        return AffineMatrix(bits, codes, scales, offsets, not coding.offsets)

    def _ggml(self, format: KeptFormat, outputs: int, inputs: int) -> GgmlMatrix:
        assert inputs % format.stored_weights == 0
        shape = outputs * inputs // format.stored_weights, format.stored_bytes
        blocks = torch.empty(shape, dtype=torch.uint8, device=self._device)
        blocks.random_(generator=self._generator)
        _set_factors(format, blocks, self.normal(len(blocks), 2) * inputs**-0.5 / _size(format))
        return GgmlMatrix(format.name, blocks.view(outputs, -1))


def _size(format: KeptFormat) -> float:
    """About the root mean square of its random weights, under factors of 1."""
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (16, format.stored_bytes), generator=generator, dtype=torch.uint8)
    _set_factors(format, blocks, torch.ones(len(blocks), 2))
    return float(GgmlMatrix(format.name, blocks).dequantize().square().mean().sqrt())


def _set_factors(format: KeptFormat, blocks: torch.Tensor, factors: torch.Tensor) -> None:
    place = blocks[:, format.factors]
    if place.shape[1] == 1:
        place.copy_(factors[:, :1].view(torch.int32) >> 23 & 0xFF)
    else:
        place.copy_(factors.half().view(torch.uint8)[:, : place.shape[1]])
