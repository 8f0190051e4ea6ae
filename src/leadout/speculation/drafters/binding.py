"""From a drafter's layout to the drafter. A new kind of model drafter gets its case here."""

import logging

import numpy as np
from torch import Tensor

from leadout.backends.interface import Backend
from leadout.config.speculative import SpeculativeConfig
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder
from leadout.models.dflash import DFlash
from leadout.models.features import Features
from leadout.models.layout import DFlashLayout, DrafterLayout, MtpLayout
from leadout.models.mtp import Mtp
from leadout.speculation.drafters.cheap_head import CheapHead
from leadout.speculation.drafters.dflash import DFlashDrafter
from leadout.speculation.drafters.interface import ModelDrafter
from leadout.speculation.drafters.mtp import MtpDrafter
from leadout.speculation.drafters.selector import Selector

log = logging.getLogger(__name__)

# A chain's next token would be less likely to hold than this, and would not repay its row.
_LEAST_CHAIN_CHANCE = 0.3


def bind_drafter(
    layout: DrafterLayout,
    binder: Binder,
    target: Decoder,
    features: Features,
    *,
    max_rows: int,
    config: SpeculativeConfig,
) -> ModelDrafter:
    """`target` was bound with the taps of `features`. A pass has at most `max_rows` rows."""
    backend, confidence = binder.backend, config.min_confidence
    match layout:
        case DFlashLayout():
            model = DFlash(layout, binder, target, features)
            selector = Selector(layout.selector) if layout.selector else None
            head = _cheap_head(layout, model.tokens, layout.logit_scale, target, backend)
            return DFlashDrafter(model, backend, max_rows, confidence, selector, head)
        case MtpLayout():
            # A request's own tokens are ranked on the host, which would wait at every step.
            head = (
                None if backend.is_asynchronous else _cheap_head(layout, None, 1.0, target, backend)
            )
            chance = _LEAST_CHAIN_CHANCE if config.adaptive else 0.0
            mtp = Mtp(layout, binder, target, features)
            return MtpDrafter(mtp, backend, features.max_rows, confidence, chance, head)
    raise AssertionError(f"{type(layout).__name__} has no drafter")


def _cheap_head(
    layout: DrafterLayout, tokens: Tensor | None, scale: float, target: Decoder, backend: Backend
) -> CheapHead | None:
    if not (layout.head and target.head_rows):
        return None
    size, width = layout.head.shape
    likely = np.arange(size, dtype=np.int32) if tokens is None else tokens.cpu().numpy()
    head = CheapHead(likely, target, scale, backend, width)
    if not head.is_part_of_target(layout.head):
        log.info("Drafts are limited to the %s tokens of the drafter's own head.", f"{size:,}")
        return None
    log.info("Drafts choose among %s likely tokens and those of the request.", f"{size:,}")
    return head
