"""The table of weight formats. Sizes, and the types that a GGUF file may hold, follow from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from torch import Tensor

from leadout.quant import ggml

# What the codes of a `BlockMatrix` are.
Precision = Literal["nvfp4", "8bit", "int4", "fp8"]
CODE_BITS: Mapping[str, int] = {"nvfp4": 4, "8bit": 8, "int4": 4, "fp8": 8}

# Of an `AffineMatrix`: the bits of a code, and the weights of a group.
AFFINE_BITS, AFFINE_GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)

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

    def loaded_bytes(self, weights: int) -> int:
        return self.widened_bytes(weights)


@dataclass(frozen=True, kw_only=True)
class GgmlFormat(Format):
    """One of ggml's types, whose name it has in lower case. It is widened as it is read."""

    # The bytes of a stored block that are its factors: FP16 ones, or a single exponent.
    factors: slice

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
        if factors.shape[1] == 1:
            return not (factors == 0xFF).any()
        return not (factors[:, 1::2] & 0x7C == 0x7C).any()  # an FP16 exponent of all ones


@dataclass(frozen=True, kw_only=True)
class KeptFormat(GgmlFormat):
    """One that would grow if it were widened, and so is read as a `GgmlMatrix`."""

    read: Callable[[Tensor], ggml.Fields]
    # Of a code, which stands for itself less `bias`, or for an entry of the codebook.
    bits: int
    bias: int = 0
    has_codebook: bool = False
    # A power of two that multiplies every weight.
    unit: float = 1.0
    # Whether an even number of each eight weights is negative.
    even_signs: bool = False

    def loaded_bytes(self, weights: int) -> int:
        return weights // self.stored_weights * self.stored_bytes

    @property
    def has_grid(self) -> bool:
        """Whether an entry is the magnitudes of several weights."""
        return self.bits >= 8

    @cached_property
    def codebook(self) -> Tensor:
        """int8 [entries, their weights], as the `gguf` package has it."""
        source = getattr(quants, "IQ4_NL" if self.name == "iq4_xs" else self.name.upper())
        if self.has_grid:
            source.init_grid()
        values = source.grid if self.has_grid else source.kvalues
        return torch.tensor(values).to(torch.int8).view(2**self.bits, -1)


_E4M3, _FP16, _FP32 = torch.float8_e4m3fn, torch.float16, torch.float32


def _linear(
    read: Callable[[Tensor], ggml.Fields], bits: int, block: int, bias: int | None, at: int = 0
) -> KeptFormat:
    """Without a bias it has offsets, and a second factor after the one at byte `at`."""
    precision: Precision = "int4" if bits == 4 else "8bit"
    factors = slice(at, at + (4 if bias is None else 2))
    shape = precision, block, _FP32, bias is None
    return KeptFormat(read.__name__, *shape, factors=factors, read=read, bits=bits, bias=bias or 0)


def _looked_up(
    read: Callable[[Tensor], ggml.Fields], bits: int, block: int, unit: float, factor_bytes: int = 2
) -> KeptFormat:
    return KeptFormat(
        *(read.__name__, "8bit", block, _FP32),
        factors=slice(0, factor_bytes),
        read=read,
        bits=bits,
        has_codebook=True,
        unit=unit,
        even_signs=read in (ggml.iq2_xxs, ggml.iq2_xs, ggml.iq3_xxs),
    )


_TABLE = (
    Format("8bit", "8bit", 32, _FP16),
    GgmlFormat("q8_0", "8bit", 32, _FP16, factors=slice(2)),
    GgmlFormat("q4_0", "int4", 32, _FP16, factors=slice(2)),
    GgmlFormat("nvfp4", "nvfp4", 16, _E4M3, factors=slice(0)),
    _linear(ggml.q4_1, bits=4, block=32, bias=None),
    _linear(ggml.q5_0, bits=5, block=32, bias=16),
    _linear(ggml.q5_1, bits=5, block=32, bias=None),
    _linear(ggml.q2_k, bits=2, block=16, bias=None, at=80),
    _linear(ggml.q3_k, bits=3, block=16, bias=4, at=108),
    _linear(ggml.q4_k, bits=4, block=32, bias=None),
    _linear(ggml.q5_k, bits=5, block=32, bias=None),
    _linear(ggml.q6_k, bits=6, block=16, bias=32, at=208),
    _looked_up(ggml.mxfp4, bits=4, block=32, unit=1 / 2, factor_bytes=1),
    _looked_up(ggml.iq4_nl, bits=4, block=32, unit=1),
    _looked_up(ggml.iq4_xs, bits=4, block=32, unit=1),
    _looked_up(ggml.iq2_xxs, bits=8, block=32, unit=1 / 8),
    _looked_up(ggml.iq2_xs, bits=9, block=16, unit=1 / 8),
    _looked_up(ggml.iq2_s, bits=10, block=16, unit=1 / 8),
    _looked_up(ggml.iq3_xxs, bits=8, block=32, unit=1 / 4),
    _looked_up(ggml.iq3_s, bits=9, block=32, unit=1),
)

# Safetensors' FP8 and packed integers have no row, since each file sets their blocks and scales.
FORMATS: Mapping[str, Format] = {each.name: each for each in _TABLE}
GGML_FORMATS = {each.name: each for each in _TABLE if isinstance(each, GgmlFormat)}
KEPT_FORMATS = {each.name: each for each in _TABLE if isinstance(each, KeptFormat)}
NVFP4_BLOCK = FORMATS["nvfp4"].block
INT8_BLOCK = FORMATS["8bit"].block
