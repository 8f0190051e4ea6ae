"""From a drafter's layout to the drafter. A new kind of model drafter gets its case here."""

from leadout.models.binding import Binder
from leadout.models.decoder import Decoder
from leadout.models.dflash import DFlash
from leadout.models.features import Features
from leadout.models.layout import DFlashLayout, DrafterLayout
from leadout.speculation.drafters.dflash import DFlashDrafter
from leadout.speculation.drafters.interface import ModelDrafter
from leadout.speculation.drafters.selector import Selector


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
            return DFlashDrafter(model, binder.backend, max_rows, min_confidence, selector)
    raise AssertionError(f"{type(layout).__name__} has no drafter")
