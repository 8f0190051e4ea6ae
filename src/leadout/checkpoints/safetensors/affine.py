"""Integer codes with a scale and an offset for each group, as each tool stores them.

| Tool | Codes | Offsets |
| MLX | `weight` [outputs, words] | `biases`, in the scales' type |
| compressed-tensors | `weight_packed`, the same | `weight_zero_point` [words, groups], or none |
| GPTQ | `qweight` [words, outputs] | `qzeros` [groups, words] |
| AWQ | `qweight` [inputs, words] | `qzeros`, and both have each eight outputs shuffled |

Words of 32 bits hold one stream of codes, the lowest bits first. AutoRound writes the last two.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from leadout.checkpoints.claims import Claims
from leadout.checkpoints.quantization import REORDERED, Packing
from leadout.checkpoints.stored import StoredMatrix, damaged
from leadout.checkpoints.tensors import MAPPED, Reading, StoredTensor
from leadout.errors import CheckpointError, UnsupportedTypeError
from leadout.quant.bits import pack_bits, unpack_bits
from leadout.quant.formats import AFFINE_BITS, AFFINE_GROUPS, Precision
from leadout.quant.matrices import AffineMatrix, Matrix

_WORDS = (torch.int32,)
# Where in its word AWQ keeps each of eight outputs.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredAffine(StoredMatrix, ABC):
    scales: StoredTensor
    offsets: StoredTensor | None
    bits: int
    inputs: int
    # Weights under one of the file's scales.
    stored_group: int
    # Which rows of the stored matrix it is, with those of stacked experts counted through.
    outputs: range

    @property
    def precision(self) -> Precision:
        return "int4" if self.bits == 4 else "8bit"

    @property
    def type_name(self) -> str:
        return self.precision if self.is_widened else f"affine{self.kept_bits}_g{self.group}"

    @property
    def is_low_bit(self) -> bool:
        return self.bits <= 4

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.outputs), self.inputs

    @property
    def kept_bits(self) -> int:
        return min(bits for bits in AFFINE_BITS if bits >= self.bits)

    @property
    def group(self) -> int:
        return math.gcd(self.stored_group, max(AFFINE_GROUPS))

    @property
    def is_widened(self) -> bool:
        """FP32 scales fit only a `BlockMatrix`."""
        return self.scales.dtype == torch.float32

    @property
    def nbytes(self) -> int:
        whole = sum(each.nbytes for each in (self.values, self.scales, self.offsets) if each)
        all_outputs = math.prod(self.scales.shape) * self.stored_group // self.inputs
        return whole * len(self.outputs) // all_outputs

    @property
    def memory_bytes(self) -> int:
        weights = math.prod(self.shape)
        if self.is_widened:
            return weights // (2 if self.bits == 4 else 1) + weights // min(AFFINE_GROUPS) * 8
        return weights * self.kept_bits // 8 + weights // self.group * 4

    def rows(self, start: int, stop: int) -> Self:
        return replace(self, outputs=self.outputs[start:stop])

    def read(self, reading: Reading = MAPPED) -> Matrix:
        codes, scales, offsets = self._parts(reading)
        for stored, numbers in ((self.scales, scales), (self.offsets, offsets)):
            if stored and not np.isfinite(numbers.float().numpy()).all():
                raise damaged(stored, "holds a value that is not finite")
        if self.bits != self.kept_bits:
            codes = pack_bits(unpack_bits(codes, self.bits), self.kept_bits)
        has_zero_points = not offsets.is_floating_point()
        offsets = -offsets.to(scales.dtype) if has_zero_points else offsets
        matrix = AffineMatrix(self.kept_bits, codes, scales, offsets, has_zero_points)
        return matrix.widened() if self.is_widened else matrix.regrouped(self.group)

    @abstractmethod
    def _parts(self, reading: Reading) -> tuple[Tensor, Tensor, Tensor]:
        """By output: the codes as bytes, the scales, and the offsets or integer zero points."""

    def _own_rows(self, stored: StoredTensor, reading: Reading) -> Tensor:
        return stored.rows(self.outputs.start, self.outputs.stop).read(reading)

    @property
    def _own(self) -> slice:
        return slice(self.outputs.start, self.outputs.stop)


@dataclass(frozen=True, slots=True, kw_only=True)
class MlxAffine(StoredAffine):
    def _parts(self, reading: Reading) -> tuple[Tensor, Tensor, Tensor]:
        assert self.offsets
        codes, scales, offsets = (
            self._own_rows(each, reading) for each in (self.values, self.scales, self.offsets)
        )
        return codes.view(torch.uint8), scales, offsets


@dataclass(frozen=True, slots=True, kw_only=True)
class CompressedAffine(StoredAffine):
    """Its codes and zero points are both stored half their range too high."""

    def _parts(self, reading: Reading) -> tuple[Tensor, Tensor, Tensor]:
        codes, scales = (self._own_rows(each, reading) for each in (self.values, self.scales))
        if not self.offsets:
            return codes.view(torch.uint8), scales, torch.full(scales.shape, 2 ** (self.bits - 1))
        # [experts, groups, words]
        words = self.offsets.read().view(-1, *self.offsets.shape[-2:]).transpose(1, 2)
        zeros = unpack_bits(_bytes(words.flatten(0, 1)), self.bits)[:, : self.scales.shape[-2]]
        by_output = zeros.reshape(*words.shape[:2], -1).transpose(1, 2).flatten(0, 1)
        return codes.view(torch.uint8), scales, by_output[self._own]


@dataclass(frozen=True, slots=True, kw_only=True)
class TransposedAffine(StoredAffine):
    packing: Packing
    # The group of each input.
    group_index: StoredTensor | None
    # AutoGPTQ gives every module one, of zeros.
    bias: StoredTensor | None

    def _parts(self, reading: Reading) -> tuple[Tensor, Tensor, Tensor]:
        assert self.offsets
        self._check_extras()
        words, scales = self.values.read(reading), self.scales.read()
        zeros = unpack_bits(_bytes(self.offsets.read()), self.bits)[:, : scales.shape[1]]
        if self.packing == "awq":
            words = _as_gptq(words)
            zeros = zeros.view(len(zeros), -1, 8)[..., _AWQ_PLACES].flatten(1)
        elif self.packing == "gptq":
            zeros = zeros + 1 & 2**self.bits - 1
        own = self._own
        return _bytes(words.T[own]), scales.T[own].contiguous(), zeros.T[own].contiguous()

    def _check_extras(self) -> None:
        in_order = np.arange(self.inputs) // self.stored_group
        if (index := self.group_index) and not np.array_equal(index.read().numpy(), in_order):
            fault = f"{index.name} in {index.path} {REORDERED}"
        elif self.bias and self.bias.read().any():
            fault = f"{self.bias.name} in {self.bias.path} is a linear bias"
        else:
            return
        raise UnsupportedTypeError(
            f"{fault}, which is not supported; {UnsupportedTypeError.REMEDY}"
        )


def claim_mlx(claims: Claims, module: str, shape: tuple[int, ...]) -> StoredAffine:
    codes, scales = (
        claims.claim(f"{module}.weight", (torch.uint32,)),
        claims.claim(f"{module}.scales"),
    )
    *rows, inputs = shape
    return MlxAffine(
        codes,
        scales=scales,
        offsets=claims.tensor(f"{module}.biases", *scales.shape, dtypes=(scales.dtype,)),
        bits=code_bits(claims, codes, codes.shape, shape),
        inputs=inputs,
        stored_group=group_size(claims, scales, scales.shape, shape),
        outputs=range(math.prod(rows)),
    )


def claim_compressed(claims: Claims, module: str, shape: tuple[int, ...]) -> StoredAffine:
    codes = claims.claim(f"{module}.weight_packed", _WORDS)
    scales, bits = (
        claims.claim(f"{module}.weight_scale"),
        code_bits(claims, codes, codes.shape, shape),
    )
    (*stack, outputs, inputs), group = shape, group_size(claims, scales, scales.shape, shape)
    offsets = None
    if (name := f"{module}.weight_zero_point") in claims:
        words = -(-outputs * bits // 32)
        offsets = claims.tensor(name, *stack, words, inputs // group, dtypes=_WORDS)
    return CompressedAffine(
        codes,
        scales=scales,
        offsets=offsets,
        bits=bits,
        inputs=inputs,
        stored_group=group,
        outputs=range(math.prod(shape[:-1])),
    )


def claim_transposed(
    claims: Claims, module: str, shape: tuple[int, ...], packing: Packing | None
) -> StoredAffine:
    codes, scales = claims.claim(f"{module}.qweight", _WORDS), claims.claim(f"{module}.scales")
    if not packing:
        raise CheckpointError(
            f"{claims.origin} holds {codes.name}, but no quantization_config says whether AWQ or "
            "GPTQ packed it; copy the settings of its quantize_config.json there, with quant_method"
        )
    outputs, inputs = math.prod(shape[:-1]), shape[-1]
    if packing != "awq":
        bits = code_bits(claims, codes, codes.shape[::-1], shape)
    elif codes.shape == (inputs, outputs / 8):
        bits = 4
    else:
        raise claims.unsupported(codes, f"is not {list(shape)} in AWQ's 4 bits")
    group, index = group_size(claims, scales, scales.shape[::-1], shape), f"{module}.g_idx"
    words = -(-outputs * bits // 32)
    return TransposedAffine(
        codes,
        scales=scales,
        offsets=claims.tensor(f"{module}.qzeros", inputs // group, words, dtypes=_WORDS),
        bits=bits,
        inputs=inputs,
        stored_group=group,
        outputs=range(outputs),
        packing=packing,
        group_index=claims.tensor(index, inputs, dtypes=_WORDS) if index in claims else None,
        bias=claims.optional(f"{module}.bias", outputs),
    )


def code_bits(
    claims: Claims, codes: StoredTensor, by_output: tuple[int, ...], shape: tuple[int, ...]
) -> int:
    """`by_output` is the shape of the words, with the outputs first."""
    *rows, inputs = shape
    if by_output[:-1] != tuple(rows):
        raise claims.misshapen(codes, by_output[:-1], tuple(rows))
    bits, rest = divmod(32 * by_output[-1], inputs)
    if rest or inputs % 32 or not 2 <= bits <= 8:
        raise claims.unsupported(codes, f"is not {list(shape)} in codes of 2 to 8 bits")
    return bits


def group_size(
    claims: Claims, scales: StoredTensor, by_output: tuple[int, ...], shape: tuple[int, ...]
) -> int:
    *rows, inputs = shape
    groups = by_output[-1] if by_output else 0
    if by_output[:-1] != tuple(rows) or not groups or inputs % (groups * min(AFFINE_GROUPS)):
        how = f"does not divide weights of {list(shape)} into equal groups of a multiple of 32"
        raise claims.unsupported(scales, how)
    return inputs // groups


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)


def _as_gptq(awq_words: Tensor) -> Tensor:
    """It transposes each block of eight by eight nibbles, in three rounds of swapping its parts."""
    inputs, width = awq_words.shape
    words = awq_words.numpy().view(np.uint32).copy()
    for apart, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        early, late = words.reshape(-1, 2, apart * width).swapaxes(0, 1)
        swapped = (early >> 4 * apart ^ late) & mask
        late ^= swapped
        early ^= swapped << 4 * apart
    by_place = torch.from_numpy(words.view(np.int32)).view(inputs // 8, 8, width)
    return by_place[:, _AWQ_PLACES].transpose(1, 2).flatten(1)
