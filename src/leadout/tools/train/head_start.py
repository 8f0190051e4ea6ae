"""Weights with which a shallow drafter knows where to look before its first step.

The next token depends most on the anchor and on the last features. A mask has neither, and from
random weights it spends much of a short run finding them. Attention has no bias, but the rows that
it is given have a large common part, so a linear function of them can be nearly constant.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from leadout.models.layout import DFlashLayout, ModelLayout
from leadout.tools.train.statistics import ReplyStatistics

# Of the first layer's heads. The others start at random.
_RECENT_SHARE, _ANCHOR_SHARE = 2 / 3, 1 / 5
# In radians a position: together these turn a score down steadily over the nearest keys.
_SLOWEST, _FASTEST = 0.02, 0.6
# The weights of the chosen directions in a query or key, and of the random ones.
_CHOSEN, _RANDOM = 4.0, 0.3
# Queries and keys are normalised, so only their gain can make attention sharp.
_GAIN = 2.0
_RIDGE = 1e-2


def head_start(
    tensors: Mapping[str, Tensor],
    layout: DFlashLayout,
    target: ModelLayout,
    statistics: ReplyStatistics,
) -> dict[str, Tensor]:
    """Replacements for some of the random `tensors`."""
    features = statistics.features.float()
    scales = 1 / statistics.tap_sizes.repeat_interleave(target.hidden_size)
    if any(layout.tap_norms):
        features, scales = _normalized(features), torch.ones_like(scales)
    features = features.flatten(1)
    fuse = _principal_directions(features * scales, target.hidden_size) * scales

    embedding = target.embedding.read().dequantize()
    masks = embedding[layout.mask_token].expand(len(features) // 16 + 1, -1)
    kinds = features @ fuse.T, embedding[statistics.tokens], masks
    is_context, is_anchor, is_mask = _indicators([_normalized(rows) for rows in kinds])
    one = is_context + is_anchor + is_mask

    attention = layout.layers[0].attention
    frequencies = torch.tensor(attention.settings.rotary.frequencies)
    near, flag = torch.zeros(2, attention.settings.head_dim, 1)
    near[: len(frequencies), 0] = (frequencies > _SLOWEST) & (frequencies < _FASTEST)
    flag[frequencies.argmin()] = 1  # it hardly turns within a window
    # What each kind of head adds to its queries, and to its keys.
    recent = (near + 2 * flag) * one, near * one + 2 * flag * (2 * is_context - one)
    anchor = 3 * flag * one, 3 * flag * (2 * is_anchor - one)

    found = {layout.fuse.values.name: fuse}
    first_row = 0
    for side, matrix in enumerate((attention.query, attention.key)):
        name, rows = matrix.values.name, matrix.shape[0]
        first_row = first_row if name in found else 0  # a fused matrix has both
        weights = found.setdefault(name, tensors[name].float())
        heads = weights[first_row : first_row + rows].view(-1, *recent[side].shape)
        middle = round(_RECENT_SHARE * len(heads))
        end = middle + round(_ANCHOR_SHARE * len(heads))
        for own, added in ((heads[:middle], recent), (heads[middle:end], anchor)):
            own.mul_(_RANDOM).add_(_CHOSEN * added[side])
        first_row += rows
    for norm in filter(None, (attention.query_norm, attention.key_norm)):
        found[norm.weight.name] = _GAIN * tensors[norm.weight.name]
    return {name: values.bfloat16() for name, values in found.items()}


def _principal_directions(rows: Tensor, count: int) -> Tensor:
    """A matrix that keeps the most of `rows`, and evens out their spread halfway."""
    variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    kept: Tensor = (directions[:, -count:] * (variances[-count:] + _RIDGE) ** -0.25).T
    # Mixed, so that no channel stands out when the drafter is quantised.
    noise = torch.randn(count, count, generator=torch.Generator().manual_seed(2))
    kept = torch.linalg.qr(noise).Q @ kept
    return kept.div_(kept.norm(dim=1).mean())


def _indicators(kinds: list[Tensor]) -> Tensor:
    """For each kind of row, the vector whose product is nearest to 1 for it and 0 for the rest."""
    rows = torch.cat(kinds)
    gram = rows.T @ rows + _RIDGE * len(rows) * torch.eye(rows.shape[1])
    vectors: Tensor = torch.linalg.solve(gram, torch.stack([own.sum(0) for own in kinds], 1))
    return vectors.T


def _normalized(rows: Tensor) -> Tensor:
    return functional.rms_norm(rows, rows.shape[-1:], eps=1e-6)
