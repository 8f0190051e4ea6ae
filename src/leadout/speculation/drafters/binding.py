"""From a drafter's layout to the drafter. A new kind of model drafter gets its case here."""

import logging

import numpy as np

from leadout.backends.interface import Backend
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder
from leadout.models.dflash import DFlash
from leadout.models.features import Features
from leadout.models.layout import DFlashLayout, DrafterLayout
from leadout.speculation.drafters.cheap_head import CheapHead
from leadout.speculation.drafters.dflash import DFlashDrafter
from leadout.speculation.drafters.interface import ModelDrafter
from leadout.speculation.drafters.selector import Selector

log = logging.getLogger(__name__)


def bind_drafter(
    layout: DrafterLayout,
    binder: Binder,
    target: Decoder,
    features: Features,
    *,
    max_rows: int,
    min_confidence: float,
) -> ModelDrafter:
    """`target` was bound with the taps of `features`. A pass has at most `max_rows` rows."""
    match layout:
        case DFlashLayout():
            model = DFlash(layout, binder, target, features)
            selector = Selector(layout.selector) if layout.selector else None
            head = _cheap_head(layout, model, target, binder.backend)
            return DFlashDrafter(model, binder.backend, max_rows, min_confidence, selector, head)
    raise AssertionError(f"{type(layout).__name__} has no drafter")


def _cheap_head(
    layout: DFlashLayout, model: DFlash, target: Decoder, backend: Backend
) -> CheapHead | None:
    if not (layout.head and target.head_rows):
        return None
    size, width = layout.head.shape
    likely = np.arange(size, dtype=np.int32) if model.tokens is None else model.tokens.cpu().numpy()
    head = CheapHead(likely, target, layout.logit_scale, backend, width)
    if not head.is_part_of_target(layout.head):
        log.info("Drafts are limited to the %s tokens of the drafter's own head.", f"{size:,}")
        return None
    log.info("Drafts choose among %s likely tokens and those of the request.", f"{size:,}")
    return head
