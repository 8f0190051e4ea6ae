"""Element-wise arithmetic. Each compiled function is one kernel, for any shape.

Factors are FP32 arrays: a Python number would be rounded to BF16, and compiled into the kernel.
"""

from collections.abc import Callable
from typing import ParamSpec, cast

import mlx.core as mx

from leadout.backends.interface import Norm

Arguments = ParamSpec("Arguments")


def _fused(function: Callable[Arguments, mx.array]) -> Callable[Arguments, mx.array]:
    return cast(Callable[Arguments, mx.array], mx.compile(function, shapeless=True))


@_fused
def scaled(rows: mx.array, factor: mx.array) -> mx.array:
    return (rows * factor).astype(rows.dtype)


@_fused
def add_scaled(hidden: mx.array, rows: mx.array, factor: mx.array) -> mx.array:
    return hidden + rows * factor


@_fused
def rotate(heads: mx.array, partners: mx.array, cosines: mx.array, sines: mx.array) -> mx.array:
    return (heads * cosines + partners * sines).astype(heads.dtype)


@_fused
def softplus_gated(heads: mx.array, gates: mx.array) -> mx.array:
    return (heads * mx.logaddexp(gates.astype(mx.float32), 0)).astype(heads.dtype)


@_fused
def sigmoid_gated(heads: mx.array, gates: mx.array) -> mx.array:
    return (heads * mx.sigmoid(gates.astype(mx.float32))).astype(heads.dtype)


@_fused
def silu(rows: mx.array) -> mx.array:
    return rows * mx.sigmoid(rows)


@_fused
def decays(steps: mx.array, rates: mx.array, bias: mx.array) -> mx.array:
    return mx.exp(rates * mx.logaddexp(steps + bias, 0))


@_fused
def swiglu(gates: mx.array, ups: mx.array, gate_factor: mx.array, up_factor: mx.array) -> mx.array:
    wide = gates * gate_factor
    return (wide * mx.sigmoid(wide) * (ups * up_factor)).astype(gates.dtype)


@_fused
def noise(tokens: mx.array, low_key: mx.array, high_key: mx.array) -> mx.array:
    """As the reference's. The uniform number stays below 1, to which FP32 might round it."""
    hashed = _mix(_mix(tokens ^ low_key) + high_key)
    uniform = ((hashed >> 1).astype(mx.float32) + 0.5) / 2.0**31
    return -mx.log1p(-mx.minimum(uniform, 1 - 2.0**-24))


def _mix(words: mx.array) -> mx.array:
    words = (words ^ words >> 16) * mx.array(0x7FEB352D, mx.uint32)
    words = (words ^ words >> 15) * mx.array(0x846CA68B, mx.uint32)
    return words ^ words >> 16


def joined(parts: list[mx.array], axis: int) -> mx.array:
    return parts[0] if len(parts) == 1 else mx.concatenate(parts, axis)


def normalizer(norm: Norm | None, dtype: mx.Dtype = mx.float32) -> Callable[[mx.array], mx.array]:
    """Its results have `dtype`, unless its rows have a wider one."""
    if norm is None:
        return lambda rows: rows
    weight, epsilon = mx.array(norm.weight.numpy()).astype(dtype), norm.epsilon
    mx.eval(weight)
    return lambda rows: mx.fast.rms_norm(rows, weight, epsilon)
