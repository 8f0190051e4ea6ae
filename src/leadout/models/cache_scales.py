"""FP8 cache scales for checkpoints that have none.

A scale of 1 would put Laguna's values, which peak near 0.5, among E4M3's subnormals. The weights
give a bound instead: a normed row has length sqrt(width), so an output is at most that times the
length of its weights. Nothing is ever clipped, and typical values, about sqrt(width) below the
bound, have some ten octaves of full precision beneath them.
"""

import math

import torch
from torch import Tensor

from leadout.backends.interface import AttentionSettings, AttentionWeights
from leadout.quant.formats import E4M3_MAX
from leadout.quant.matrices import Matrix


def bounding_scales(
    weights: AttentionWeights, settings: AttentionSettings, context_gain: Tensor | None
) -> tuple[float, float]:
    """`context_gain` bounds the weights of other norms whose rows also become keys and values."""
    own = weights.input_norm.weight if weights.input_norm else None
    gain = torch.stack([each.abs() for each in (own, context_gain) if each is not None]).amax(0)
    if weights.key_norm:
        key_bound = math.sqrt(settings.head_dim) * float(weights.key_norm.weight.abs().max())
    else:
        key_bound = math.sqrt(2) * _output_bound(weights.key, gain)  # a turn mixes two channels
    key_bound *= max(settings.rotary.amplitude, 1)
    return _scale_for(key_bound), _scale_for(_output_bound(weights.value, gain))


def _output_bound(matrix: Matrix, gain: Tensor) -> float:
    weights = matrix.dequantize()
    weights = weights * gain.to(weights.device)
    return math.sqrt(len(gain)) * float(weights.square().sum(1).max().sqrt())


def _scale_for(bound: float) -> float:
    """A power of two, so that dividing by it rounds nothing."""
    return math.ldexp(1, math.frexp(bound / E4M3_MAX)[1])
