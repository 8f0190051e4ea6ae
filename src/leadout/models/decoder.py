"""The target model's forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from leadout.backends.batch import Batch
from leadout.backends.interface import Activations, Block
from leadout.models.binding import Binder
from leadout.models.layout import ModelLayout
from leadout.models.precision import shared_role


class Tap(NamedTuple):
    """A block that copies the residual stream, and the layer that it follows."""

    layer: int
    block: Block


def bind_layers(layout: ModelLayout, binder: Binder, taps: Sequence[Tap] = ()) -> list[Block]:
    blocks: list[Block] = []
    role = shared_role(layout)
    for index, layer in enumerate(layout.layers):
        blocks.append(binder.mixer(layer.mixer, layout.residual_scale))
        blocks.append(binder.feed_forward(layer, role, layout.residual_scale))
        blocks += [tap.block for tap in taps if tap.layer == index]
    return blocks


class Decoder:
    def __init__(
        self,
        layout: ModelLayout,
        binder: Binder,
        taps: Sequence[Tap] = (),
        *,
        looks_up_head: bool = False,
    ) -> None:
        # The two largest matrices go first, while there is most room to read them.
        self.embed, self.head, self.head_rows = binder.ends(layout, looks_up_head=looks_up_head)
        self.vocab_size = layout.vocab_size
        self._logit_scale = layout.logit_scale
        self._embedding_scale = layout.embedding_scale
        self._final_norm = binder.norm(layout.final_norm)
        self._select = binder.norm(None)

        blocks = bind_layers(layout, binder, taps)
        # Only the rows that need logits need the last MLP, unless it is tapped. Other ranks do not
        # know those rows.
        last_tapped = any(tap.layer == len(layout.layers) - 1 for tap in taps)
        self._last_mlp = (
            blocks.pop() if blocks and not last_tapped and binder.shard.ranks == 1 else None
        )
        self._layers = binder.chain(blocks)

    def __call__(self, batch: Batch) -> Activations | None:
        """Logits for the batch's output rows, if it has any."""
        residuals = self.residuals(batch)
        if not batch.output_rows.shape[0]:
            return None
        return self.logits(residuals, batch.output_rows, batch.spans)

    def residuals(self, batch: Batch) -> Activations:
        """Runs the layers, which fills the cache. `logits` leaves the result as it is."""
        return self._layers(self.embed(batch.tokens, self._embedding_scale), batch.spans)

    def logits(self, residuals: Activations, rows: Tensor, spans: Tensor) -> Activations:
        if self._last_mlp:
            normed = self._final_norm(self._last_mlp(self._select(residuals, rows), spans))
        else:
            normed = self._final_norm(residuals, rows)
        return self.head(normed, self._logit_scale)
