"""The arithmetic, as differentiable functions."""

import torch
from torch import Tensor

from leadout.backends.interface import AttentionSettings, Mlp, Norm, Rotary, Routing
from leadout.quant.formats import E2M1_VALUES, E4M3_MAX, NVFP4_BLOCK
from leadout.quant.matrices import BlockMatrix, Matrix

_OUTPUTS_AT_ONCE = 1024


def project(rows: Tensor, matrix: Matrix) -> Tensor:
    """PyTorch orders a sum by the shapes at hand. In FP64 that seldom shows in an FP32 result."""
    wide = rows.double()
    if isinstance(matrix, BlockMatrix) and matrix.input_scale is not None:
        # The rounded values, with the gradient of the exact ones.
        wide = round_to_nvfp4(rows.detach(), matrix.input_scale) + (wide - wide.detach())
    parts = [
        wide
        @ matrix.part(slice(start, start + _OUTPUTS_AT_ONCE), slice(None)).dequantize().T.double()
        for start in range(0, matrix.shape[0], _OUTPUTS_AT_ONCE)
    ]
    return torch.cat(parts, dim=-1).float()


def round_to_nvfp4(rows: Tensor, input_scale: float) -> Tensor:
    """W4A4's inputs, in FP64. What exceeds the calibrated peak is clipped."""
    grid = rows.new_tensor(E2M1_VALUES)
    blocks = torch.unflatten(rows, -1, (-1, NVFP4_BLOCK))
    # Tensors, because a GPU would multiply by a number's reciprocal and so move some ties.
    factor, peaks = rows.new_tensor(input_scale), blocks.abs().amax(-1, keepdim=True)
    scales = (peaks / grid[-1] * factor).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn).float()
    sizes = blocks.abs() / (scales / factor)
    middles = (grid[:-1] + grid[1:]) / 2
    below, above = (torch.bucketize(sizes, middles, right=right) for right in (False, True))
    codes = torch.where(below % 2 == 0, below, above)  # a tie goes to the even code
    return (grid[codes] * blocks.sign() * scales).flatten(-2).double() / input_scale


def normalize(rows: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return rows
    wide = rows.double()
    return (
        wide * (wide.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
    ).float() * norm.weight


def rotate(
    heads: Tensor, positions: Tensor, rotary: Rotary, dtype: torch.dtype = torch.float64
) -> Tensor:
    """`heads` is [rows, heads, head_dim]. The angles are FP32 products, as in training."""
    frequencies = torch.tensor(rotary.frequencies, device=heads.device)
    angles = (positions.float()[:, None, None] * frequencies).to(dtype)
    cos, sin = angles.cos() * rotary.amplitude, angles.sin() * rotary.amplitude
    pairs = len(frequencies)
    low, high, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).float()


def hadamard(heads: Tensor) -> Tensor:
    """A rotation that spreads a channel that stands out over its block, and keeps dot products.

    A block is the largest power of two that divides a head.
    """
    matrix, block = heads.new_ones(1, 1, dtype=torch.float64), heads.shape[-1] & -heads.shape[-1]
    while len(matrix) < block:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    blocks = torch.unflatten(heads.double(), -1, (-1, block))
    return (blocks @ matrix).mul(block**-0.5).flatten(-2).float()


def round_to_int8(heads: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and a scale for each head."""
    peaks = heads.detach().abs().amax(-1, keepdim=True)
    return (heads.detach() * (127 / peaks.clamp(min=1e-30))).round().to(torch.int8), peaks / 127


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, distances: Tensor, settings: AttentionSettings
) -> Tensor:
    """`distances` is [rows, keys]: each query's position less each key's."""
    visible = distances >= 0 if settings.causal else torch.ones_like(distances, dtype=torch.bool)
    if settings.window is not None:
        visible &= distances.abs() < settings.window
    grouped = torch.unflatten(queries.double(), 1, (keys.shape[1], -1))
    scores = torch.einsum("rhgd,khd->hgrk", grouped, keys.double()) * settings.score_scale
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hgrk,khd->rhgd", weights, values.double()).flatten(1, 2).float()


def swiglu(rows: Tensor, mlp: Mlp) -> Tensor:
    gates = torch.nn.functional.silu(project(rows, mlp.gate).double()).float()
    return project(gates * project(rows, mlp.up), mlp.down)


def convolve(
    base: Tensor,
    side: int,
    rows: Tensor,
    kernels: Tensor,
    spans: Tensor,
    less: Tensor | None = None,
    onto: Tensor | None = None,
) -> Tensor:
    """With its first two arguments, it is a `Convolution`."""
    first_rows, lengths = spans.to(rows.device).long().T[:2]
    places = torch.arange(len(rows), device=rows.device) - first_rows.repeat_interleave(lengths)
    own = torch.unflatten(kernels, 1, (2, base.shape[1], -1, 1))[:, side]
    groups = own.shape[2], -1
    values = torch.unflatten(rows if less is None else rows - less, 1, groups)
    weights = torch.unflatten(base[side], 1, groups)
    total = (weights[0] + own[:, 0]) * values
    for tap in range(1, len(weights)):
        earlier = values.roll(tap, 0).masked_fill((places < tap)[:, None, None], 0)
        total = total + (weights[tap] + own[:, tap]) * earlier
    return total.flatten(1) if onto is None else onto + total.flatten(1)


def score_experts(
    logits: Tensor, routing: Routing, selection_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """What each expert is weighed by, and what it is chosen by."""
    logits = logits.double()
    if routing.softcap:
        logits = routing.softcap * torch.tanh(logits / routing.softcap)
    scores = logits.sigmoid() if routing.score == "sigmoid" else logits.softmax(-1)
    return scores, scores if selection_bias is None else scores + selection_bias


def route(logits: Tensor, routing: Routing, selection_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The chosen experts and their weights, both [rows, top_k]."""
    scores, ranking = score_experts(logits, routing, selection_bias)
    chosen = ranking.topk(routing.top_k).indices
    weights = scores.gather(-1, chosen)
    if routing.normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return chosen, (weights * routing.scale).float()
