"""The table of weight formats. Sizes, and the types that a GGUF file may hold, follow from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from leadout.quant import ggml

# What the codes of a `BlockMatrix` are.
Precision = Literal["nvfp4", "8bit", "int4", "fp8"]
CODE_BITS: Mapping[Precision, int] = {"nvfp4": 4, "8bit": 8, "int4": 4, "fp8": 8}

E4M3_MAX = 448.0
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Format:
    """The `BlockMatrix` that it is, or that it widens to."""

    name: str
    precision: Precision
    # Weights under one scale.
    block: int
    scale_type: torch.dtype
    offsets: bool = False

    def widened_bytes(self, weights: int) -> int:
        scale_bytes = self.scale_type.itemsize * (1 + self.offsets)
        return weights * CODE_BITS[self.precision] // 8 + weights // self.block * scale_bytes


@dataclass(frozen=True, kw_only=True)
class GgmlFormat(Format):
    """One of ggml's types, whose name it has in lower case."""

    decode: Callable[[Tensor], ggml.Decoded]
    # The bytes of a stored block that are FP16 factors.
    factors: slice
    # Whether it is read as a `GgmlMatrix`, which needs CPU kernels of its name, or widened at once.
    kept: bool = False

    @property
    def stored_weights(self) -> int:
        """In one of the file's blocks."""
        return GGML_QUANT_SIZES[GGMLQuantizationType[self.name.upper()]][0]

    @property
    def stored_bytes(self) -> int:
        """Of one of the file's blocks."""
        return GGML_QUANT_SIZES[GGMLQuantizationType[self.name.upper()]][1]

    def weights_in(self, nbytes: int) -> int:
        return nbytes // self.stored_bytes * self.stored_weights

    def is_finite(self, rows: Tensor) -> bool:
        factors = rows.numpy().reshape(-1, self.stored_bytes)[:, self.factors]
        return not (factors[:, 1::2] & 0x7C == 0x7C).any()  # an FP16 exponent of all ones


_E4M3, _FP16, _FP32 = torch.float8_e4m3fn, torch.float16, torch.float32
_TABLE = (
    Format("8bit", "8bit", 32, _FP16),
    GgmlFormat("q8_0", "8bit", 32, _FP16, decode=ggml.q8_0, factors=slice(2)),
    GgmlFormat("q4_0", "int4", 32, _FP16, decode=ggml.q4_0, factors=slice(2)),
    GgmlFormat("q4_k", "int4", 32, _FP32, True, decode=ggml.q4_k, factors=slice(4), kept=True),
    GgmlFormat("q5_k", "8bit", 32, _FP32, True, decode=ggml.q5_k, factors=slice(4), kept=True),
    GgmlFormat("q6_k", "8bit", 16, _FP32, decode=ggml.q6_k, factors=slice(208, 210), kept=True),
    GgmlFormat("nvfp4", "nvfp4", 16, _E4M3, decode=ggml.nvfp4, factors=slice(0)),
)

# Safetensors' FP8 and packed integers have no row, since each file sets their blocks and scales.
FORMATS: Mapping[str, Format] = {each.name: each for each in _TABLE}
GGML_FORMATS = {each.name: each for each in _TABLE if isinstance(each, GgmlFormat)}
NVFP4_BLOCK = FORMATS["nvfp4"].block
INT8_BLOCK = FORMATS["8bit"].block
