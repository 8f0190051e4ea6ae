"""The target model's forward pass."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from leadout.backends.interface import Block, RowNorm
from leadout.models.batch import Batch
from leadout.models.binding import Binder
from leadout.models.layout import ModelLayout
from leadout.models.precision import shared_role


class Tap(NamedTuple):
    """A copy of the residual stream after a layer, through a norm or as it is."""

    layer: int
    norm: RowNorm


class Output(NamedTuple):
    # A row for each of the batch's output rows; `None` if it has none.
    logits: Tensor | None
    # For each tap, all the batch's rows.
    features: list[Tensor]


class Decoder:
    def __init__(self, layout: ModelLayout, binder: Binder, taps: Sequence[Tap] = ()) -> None:
        backend = binder.backend
        # The two largest matrices go first, while there is most room to read them.
        self.embed = binder.embedding(layout.embedding)
        self.head = binder.linear(layout.head)
        self._logit_scale = layout.logit_scale
        self._embedding_scale = layout.embedding_scale
        self._final_norm = binder.norm(layout.final_norm)
        self._select = binder.norm(None)
        self._taps = taps

        blocks: list[Block] = []
        role = shared_role(layout)
        for layer in layout.layers:
            blocks.append(binder.attention(layer.attention, layout.residual_scale))
            blocks.append(binder.feed_forward(layer, role, layout.residual_scale))
        # Unless it is tapped, only the rows that need logits need the last MLP.
        last_tapped = any(tap.layer == len(layout.layers) - 1 for tap in taps)
        self._last_mlp = None if last_tapped else blocks.pop()
        cuts = sorted({0, len(blocks), *(2 * tap.layer + 2 for tap in taps)})
        self._stages = [(end, backend.chain(blocks[start:end])) for start, end in pairwise(cuts)]

    def __call__(self, batch: Batch) -> Output:
        hidden = self.embed(batch.tokens, self._embedding_scale)
        features: dict[int, Tensor] = {}
        for blocks_done, stage in self._stages:
            hidden = stage(hidden, batch.spans)
            for index, tap in enumerate(self._taps):
                if 2 * tap.layer + 2 == blocks_done:
                    features[index] = tap.norm(hidden)
        logits = None
        if batch.output_rows.shape[0]:
            hidden = self._select(hidden, batch.output_rows)
            if self._last_mlp:
                hidden = self._last_mlp(hidden, batch.spans)
            logits = self.head([self._final_norm(hidden)], self._logit_scale)
        return Output(logits, [features[index] for index in range(len(self._taps))])
