"""Matrices in MLX's forms, and their products."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import torch
from torch import Tensor

from leadout.backends.mlx import ops
from leadout.backends.mlx.formats import FORMS, Form
from leadout.quant.bits import pack_bits
from leadout.quant.formats import KEPT_FORMATS
from leadout.quant.ggml import own
from leadout.quant.matrices import AffineMatrix, FloatMatrix, GgmlMatrix, Matrix

_HALF_GROUP = 16


class Repacked(NamedTuple):
    """On the host: floats alone, or a form's codes, scales and perhaps biases."""

    form: Form | None
    parts: Sequence[Tensor]
    factor: float


class Weights:
    """One matrix, or the same matrix of each expert. Products are yet to be scaled by `factor`."""

    def __init__(self, form: Form | None, parts: Sequence[mx.array], factor: mx.array) -> None:
        """`factor` is FP32. If experts have any, it is [experts, 1, 1]."""
        self.form, self.parts, self.factor = form, parts, factor
        self.has_factor = bool((factor != 1).any())
        # What each product passes to MLX, since a round has several hundred of them.
        self._arguments: tuple[Any, ...] = ()
        if form:
            self._arguments = *_three(parts), True, *form[:3]
        else:
            self._columns = parts[0].swapaxes(-1, -2)
            mx.eval(self._columns)

    @classmethod
    def of(cls, matrix: Matrix, dtype: mx.Dtype) -> "Weights":
        form, parts, factor = repack(matrix, dtype)
        return cls(form, [mx.array(part) for part in parts], mx.array(factor))

    @classmethod
    def stacked(cls, experts: Sequence[Repacked]) -> "Weights":
        [form], parts = {each.form for each in experts}, []
        for same in zip(*(each.parts for each in experts), strict=True):
            parts.append(mx.stack([mx.array(part) for part in same]))
            mx.eval(parts[-1])
        has_factor = any(each.factor != 1 for each in experts)
        return cls(
            form, parts, mx.array([[[each.factor]] for each in experts] if has_factor else 1.0)
        )

    def __call__(self, rows: mx.array) -> mx.array:
        product = self.unscaled(rows)
        return ops.scaled(product, self.factor) if self.has_factor else product

    def unscaled(self, rows: mx.array) -> mx.array:
        if not (form := self.form):
            return rows @ self._columns
        rows = _doubled(rows, form) if form.doubled else rows
        return mx.quantized_matmul(rows, *self._arguments).astype(rows.dtype)

    def of_experts(self, rows: mx.array, experts: mx.array, *, are_sorted: bool) -> mx.array:
        """`rows` is [..., 1, inputs], and its first dimensions broadcast with `experts`."""
        if not (form := self.form):
            return mx.gather_mm(rows, self._columns, None, experts, sorted_indices=are_sorted)
        codes, scales, biases, *others = self._arguments
        rows = _doubled(rows, form) if form.doubled else rows
        return mx.gather_qmm(
            rows, codes, scales, biases, None, experts, *others, sorted_indices=are_sorted
        ).astype(rows.dtype)

    def factors_of(self, experts: mx.array) -> mx.array:
        return self.factor[experts] if self.has_factor else self.factor

    def look_up(self, tokens: mx.array) -> mx.array:
        """FP32 rows, with the factor."""
        parts, form = [part[tokens] for part in self.parts], self.form
        rows = widen(parts, form, mx.float32) if form else parts[0].astype(mx.float32)
        if form and form.doubled:
            low, high = mx.split(rows.reshape(len(tokens), -1, 2 * _HALF_GROUP), 2, 2)
            rows = (low + high * 2**form.bits).flatten(1)
        return rows * self.factor


def multiply(
    rows: mx.array, parts: Sequence[mx.array], form: Form, *, transpose: bool = True
) -> mx.array:
    return mx.quantized_matmul(rows, *_three(parts), transpose, *form[:3])


def widen(parts: Sequence[mx.array], form: Form, dtype: mx.Dtype) -> mx.array:
    codes, scales, biases = _three(parts)
    if biases is not None:  # they set the precision of the arithmetic
        scales, biases = scales.astype(dtype), biases.astype(dtype)
    return mx.dequantize(codes, scales, biases, *form[:3], dtype=dtype)


def _three(parts: Sequence[mx.array]) -> tuple[mx.array, mx.array, mx.array | None]:
    return parts[0], parts[1], parts[2] if len(parts) > 2 else None


def _doubled(rows: mx.array, form: Form) -> mx.array:
    blocks = mx.unflatten(rows, -1, (-1, _HALF_GROUP))
    return mx.concatenate([blocks, blocks * 2**form.bits], -1).flatten(-2)


def repack(matrix: Matrix, dtype: mx.Dtype) -> Repacked:
    """Codes keep their values. Floats and a block's scales are rounded to `dtype`.

    An `AffineMatrix` stays exact, with FP32 scales and biases where `dtype` cannot hold them.
    """
    floats = torch.float32 if dtype == mx.float32 else torch.bfloat16
    if isinstance(matrix, FloatMatrix):
        return Repacked(None, [matrix.values.to(floats).contiguous()], 1.0)
    if isinstance(matrix, AffineMatrix):
        is_exact = matrix.scales.dtype == floats and not matrix.has_zero_points
        numbers = (
            [matrix.scales, matrix.offsets]
            if is_exact
            else [matrix.scales.float(), matrix.plain_offsets()]
        )
        parts = [_words(matrix.codes), *(each.contiguous() for each in numbers)]
        return Repacked(Form(matrix.group, matrix.bits), parts, 1.0)
    if isinstance(matrix, GgmlMatrix):
        form, format = FORMS[matrix.kind], KEPT_FORMATS[matrix.kind]
        if form.mode == "mxfp4":
            blocks, outputs = matrix.blocks.reshape(-1, format.stored_bytes), matrix.shape[0]
            codes = pack_bits(format.read(blocks).codes.view(outputs, -1), form.bits)
            return Repacked(form, [_words(codes), blocks[:, 0].reshape(outputs, -1).clone()], 1.0)
        matrix, zero = matrix.widened(), format.bias
    else:
        form, zero = FORMS["mxfp8" if matrix.precision == "fp8" else matrix.precision], 128
    if form.mode != "affine":
        scales = matrix.block_scales.view(torch.uint8).contiguous()
        return Repacked(form, [_words(matrix.codes.view(torch.uint8)), scales], matrix.scale)

    if matrix.precision == "int4":
        codes, zero = matrix.codes, 8
    else:
        codes = matrix.codes.view(torch.uint8) + zero  # bytes wrap
        if form.doubled:
            halves = codes.view(len(codes), -1, _HALF_GROUP)
            codes = torch.cat([halves & 2**form.bits - 1, halves >> form.bits], 2).flatten(1)
        codes = pack_bits(codes, form.bits)
    # From the rounded scale, so that its error grows from a block's zero and not from its end.
    scales = matrix.block_scales.to(floats).contiguous()
    biases = scales.float() * -zero + (0 if matrix.offsets is None else matrix.offsets)
    if form.doubled:
        biases /= 1 + 2**form.bits
    return Repacked(form, [_words(codes), scales, biases.to(floats)], matrix.scale)


def _words(codes: Tensor) -> Tensor:
    """A file's tensor may start at any byte."""
    aligned = codes.is_contiguous() and codes.data_ptr() % 4 == codes.storage_offset() % 4 == 0
    return (codes if aligned else own(codes)).view(torch.uint32)
