"""Whether a drafter that borrows the target's head gets a copy of its likely rows."""

import math
from dataclasses import replace

from leadout.backends.description import Description
from leadout.loader.resolve import DrafterFiles
from leadout.models.layout import ModelLayout

# A smaller head is too little of a round to be worth the drafts that its other tokens would give.
_LEAST_HEAD_SHARE = 0.08
_LEAST_VOCABULARY = 32768


def with_cheap_head(
    drafter: DrafterFiles, target: ModelLayout, asked: int | None, device: Description
) -> DrafterFiles:
    """A tokenizer numbers its merges from the commonest on, so the first tokens are the likely."""
    if drafter.layout.head:
        return drafter
    size = asked or target.vocab_size
    if not asked and device.is_slow_to_multiply and _is_costly(target):
        size //= 4
    if size >= target.vocab_size:
        return drafter
    return replace(drafter, layout=replace(drafter.layout, head=target.head.rows(0, size)))


def _is_costly(target: ModelLayout) -> bool:
    active = [target.head]
    for layer in target.layers:
        active += *layer.mixer.projections, *(layer.shared or ())
        if experts := layer.experts:
            active += experts.routing.top_k * list(experts.mlps[0])
    share = math.prod(target.head.shape) / sum(math.prod(matrix.shape) for matrix in active)
    return target.vocab_size >= _LEAST_VOCABULARY and share >= _LEAST_HEAD_SHARE
