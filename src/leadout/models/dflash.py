"""A DFlash drafter's two passes: caching the target's features, and drafting a block."""

import torch
from torch import Tensor

from leadout.backends.batch import Batch
from leadout.backends.interface import Activations, Block
from leadout.checkpoints.stored import read_vector
from leadout.errors import CheckpointError
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder, Tap
from leadout.models.layout import DrafterLayout


class Features:
    """What the target's taps copied in its last pass, side by side."""

    def __init__(self, layout: DrafterLayout, binder: Binder, max_rows: int) -> None:
        width = layout.fuse.shape[1] // len(layout.taps)
        blocks, self.rows = binder.taps(layout.tap_norms, max_rows, width)
        self.taps = list(map(Tap, layout.taps, blocks))


class DFlash:
    """Its layers use the target's page tables, so its context lives and dies with the target's."""

    def __init__(
        self,
        layout: DrafterLayout,
        binder: Binder,
        target: Decoder,
        features: Features,
        vocab_size: int,
    ) -> None:
        self.block_size = layout.block_size
        self.mask_token = layout.mask_token
        # Then a shorter block gives the start of a longer one, at less cost.
        self.causal = all(layer.attention.settings.causal for layer in layout.layers)
        # The target's token for each column of a reduced head.
        self.tokens = _reduced_tokens(layout, vocab_size, binder.backend.device)
        self._layout = layout
        self._embed = binder.embedding(layout.embedding) if layout.embedding else target.embed
        self._head = binder.linear(layout.head) if layout.head else target.head
        self._features = features
        self._final_norm = binder.norm(layout.final_norm)

        gain = None if layout.normalizes_context else read_vector(layout.context_norm.weight)
        blocks: list[Block] = []
        for layer in layout.layers:
            blocks.append(binder.attention(layer.attention, 1.0, gain))
            blocks.append(binder.feed_forward(layer, "dense", 1.0))
        self._layers = binder.backend.chain(blocks)
        self._context = binder.context_writer(layout, attentions=blocks[::2])

    def write_context(self, batch: Batch) -> None:
        """Cache the target's last pass. Rows that it rejects are overwritten before any is read."""
        self._context(self._features.rows(len(batch.tokens)), batch.spans)

    def __call__(self, batch: Batch) -> Activations:
        """Each segment is an anchor and masks; a mask's row predicts the token in its own place.

        The block's keys and values go where the context of those positions will later go.
        """
        self._context.flush(batch.spans)
        hidden = self._layers(self._embed(batch.tokens, self._layout.embedding_scale), batch.spans)
        return self._head(self._final_norm(hidden, batch.output_rows), self._layout.logit_scale)


def _reduced_tokens(layout: DrafterLayout, vocab_size: int, device: torch.device) -> Tensor | None:
    if layout.token_offsets is None:
        return None
    offsets = layout.token_offsets.read()
    tokens = offsets + torch.arange(len(offsets))
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise CheckpointError(
            f"d2t in {layout.token_offsets.path} points outside the target's vocabulary"
        )
    return tokens.to(device, torch.int32)
