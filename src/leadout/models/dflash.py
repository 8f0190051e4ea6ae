"""A DFlash drafter's two passes: caching the target's features, and drafting a block."""

from dataclasses import replace

import torch
from torch import Tensor

from leadout.backends.batch import Batch
from leadout.backends.interface import Activations, AttentionBlock, Block
from leadout.checkpoints.stored import read_vector
from leadout.errors import CheckpointError
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder
from leadout.models.features import Features, Feed, LazyFeed
from leadout.models.layout import DFlashLayout


class DFlash:
    """Its layers use the target's page tables, so its context lives and dies with the target's."""

    def __init__(
        self,
        layout: DFlashLayout,
        binder: Binder,
        target: Decoder,
        features: Features,
        feed: type[Feed] | None = None,
    ) -> None:
        self.block_size = layout.block_size
        self.mask_token = layout.mask_token
        # Then a shorter block gives the start of a longer one, at less cost.
        self.causal = all(layer.attention.settings.causal for layer in layout.layers)
        # The target's token for each column of a reduced head.
        self.tokens = _reduced_tokens(layout, target.vocab_size, binder.backend.device)
        self._layout = layout
        self._embed = binder.embedding(layout.embedding) if layout.embedding else target.embed
        self._head = binder.linear(layout.head) if layout.head else target.head
        self._final_norm = binder.norm(layout.final_norm)

        gain = None if layout.normalizes_context else read_vector(layout.context_norm.weight)
        attentions: list[AttentionBlock] = []
        blocks: list[Block] = []
        for layer in layout.layers:
            own = replace(
                layer.attention, settings=replace(layer.attention.settings, has_context=True)
            )
            attentions.append(binder.attention(own, 1.0, gain))
            blocks += attentions[-1], binder.feed_forward(layer, "dense", 1.0)
        self._layers = binder.backend.chain(blocks)
        fuse, norm = binder.linear(layout.fuse, fills_cache=True), binder.norm(layout.context_norm)

        def write_context(rows: Activations, spans: Tensor) -> None:
            context = norm(fuse(rows))
            for attention in attentions:
                attention.write_context(context, spans, normalize=layout.normalizes_context)

        on_host = binder.backend.device.type == "cpu" and not binder.backend.is_asynchronous
        self.context = (feed or (LazyFeed if on_host else Feed))(features, write_context)

    def __call__(self, batch: Batch) -> Activations:
        """Each segment is an anchor and masks; a mask's row predicts the token in its own place.

        The block's keys and values go where the context of those positions will later go.
        """
        self.context.flush(batch.spans)
        hidden = self._layers(self._embed(batch.tokens, self._layout.embedding_scale), batch.spans)
        return self._head(self._final_norm(hidden, batch.output_rows), self._layout.logit_scale)


def _reduced_tokens(layout: DFlashLayout, vocab_size: int, device: torch.device) -> Tensor | None:
    if layout.token_offsets is None:
        return None
    offsets = layout.token_offsets.read()
    tokens = offsets + torch.arange(len(offsets))
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise CheckpointError(
            f"d2t in {layout.token_offsets.path} points outside the target's vocabulary"
        )
    return tokens.to(device, torch.int32)
