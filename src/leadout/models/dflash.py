"""A DFlash or DFlash2 drafter's two passes: caching the target's features, and drafting a block."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from leadout.backends.batch import Batch
from leadout.backends.interface import Activations, Block
from leadout.checkpoints.stored import read_vector
from leadout.errors import CheckpointError
from leadout.models.binding import Binder
from leadout.models.convolution import convolved
from leadout.models.decoder import Decoder
from leadout.models.features import Features, Feed, LazyFeed
from leadout.models.layout import DFlashLayout

_Writer = Callable[[Activations, Tensor], None]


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
        self._whole_head = target.head
        self._final_norm = binder.norm(layout.final_norm)

        # DFlash2's: from the final rows to their part in the selector's scores.
        self.gates = binder.linear(layout.selector.projection) if layout.selector else None

        writers: list[_Writer] = []
        blocks: list[Block] = []
        for index in range(len(layout.layers)):
            write, *halves = _bind_layer(layout, index, binder)
            writers.append(write)
            blocks += halves
        self._layers = binder.backend.chain(blocks)
        fuse, norm = binder.linear(layout.fuse, fills_cache=True), binder.norm(layout.context_norm)

        def write_context(rows: Activations, spans: Tensor) -> None:
            context = norm(fuse(rows))
            for write in writers:
                write(context, spans)

        on_host = binder.backend.device.type == "cpu" and not binder.backend.is_asynchronous
        self.context = (feed or (LazyFeed if on_host else Feed))(features, write_context)

    def __call__(self, batch: Batch) -> Activations:
        return self.logits(self.final_rows(batch))

    def final_rows(self, batch: Batch) -> Activations:
        """Each segment is an anchor and masks; a mask's row predicts the token in its own place.

        The block's keys and values go where the context of those positions will later go.
        """
        self.context.flush(batch.spans)
        hidden = self._layers(self._embed(batch.tokens, self._layout.embedding_scale), batch.spans)
        return self._final_norm(hidden, batch.output_rows)

    def logits(self, final_rows: Activations, *, whole: bool = False) -> Activations:
        """With `whole`, from the target's head in place of a reduced one."""
        return (self._whole_head if whole else self._head)(final_rows, self._layout.logit_scale)


def _bind_layer(layout: DFlashLayout, index: int, binder: Binder) -> tuple[_Writer, Block, Block]:
    """What caches its context, and its two halves."""
    layer = layout.layers[index]
    own = replace(layer.attention, settings=replace(layer.attention.settings, has_context=True))
    context_norm = own.input_norm if layout.normalizes_context else layout.context_norm
    gain = read_vector(context_norm.weight).abs()
    if not layout.convolutions:
        attention = binder.attention(own, 1.0, gain)
        write = partial(attention.write_context, normalize=layout.normalizes_context)
        return write, attention, binder.feed_forward(layer, "dense", 1.0)

    first, second = layout.convolutions[index]
    # A row's own part of a kernel has no bound, but the cache's scales leave room for it.
    spread = read_vector(first.base)[0].abs().sum(0)
    gain = gain.maximum(read_vector(own.input_norm.weight).abs() * spread)
    attention = binder.attention(own, 1.0, gain, normed=False)
    mlp = binder.feed_forward(layer, "dense", 1.0, normed=False)
    normalize = binder.norm(own.input_norm) if layout.normalizes_context else None

    def write_unconvolved(context: Activations, spans: Tensor) -> None:
        attention.write_context(
            normalize(context) if normalize else context, spans, normalize=False
        )

    return (
        write_unconvolved,
        convolved(attention, own.input_norm, first, binder),
        convolved(mlp, layer.mlp_norm, second, binder),
    )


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
