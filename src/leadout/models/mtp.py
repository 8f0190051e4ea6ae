"""An MTP head's two passes: caching the target's rows, and guessing one token further."""

from dataclasses import replace

from torch import Tensor

from leadout.backends.interface import Activations
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder
from leadout.models.features import Features
from leadout.models.layout import MtpLayout


class Mtp:
    """Its row at a position joins a final row there with the token after it, and guesses the next.

    Its layer uses the target's page table, so its context lives and dies with the target's.
    """

    def __init__(
        self, layout: MtpLayout, binder: Binder, target: Decoder, features: Features
    ) -> None:
        [layer], norms = layout.layers, [layout.embedding_norm, layout.hidden_norm]
        self._embed, self._features = target.embed, features
        self._head = binder.linear(layout.head) if layout.head else target.head
        self._whole_head = target.head
        self._halves, self._pair = binder.taps(norms, features.max_rows, layout.tap_width)
        self._fuse = binder.linear(layout.fuse, fills_cache=True)
        self._select, self._final_norm = binder.norm(None), binder.norm(layout.final_norm)
        settings = replace(layer.attention.settings, has_context=True)
        self._attention = binder.attention(replace(layer.attention, settings=settings), 1.0)
        mlp = binder.feed_forward(layer, "dense", 1.0, may_offload=False)
        self._layer = binder.backend.chain([self._attention, mlp])

    def target_rows(self, count: int, chosen: Tensor) -> Activations:
        """Some of the final rows of the target's last pass, which had `count` rows."""
        return self._select(self._features.rows(count), chosen)

    def write_context(self, rows: Activations, next_tokens: Tensor, spans: Tensor) -> None:
        self._attention.write_context(self._fused(rows, next_tokens, spans), spans, normalize=True)

    def final_rows(self, rows: Activations, next_tokens: Tensor, spans: Tensor) -> Activations:
        """`rows` are the target's final rows, or its own of the position before."""
        return self._final_norm(self._layer(self._fused(rows, next_tokens, spans), spans))

    def logits(self, final_rows: Activations, *, whole: bool = False) -> Activations:
        """With `whole`, from the target's head in place of a reduced one."""
        return (self._whole_head if whole else self._head)(final_rows)

    def _fused(self, rows: Activations, next_tokens: Tensor, spans: Tensor) -> Activations:
        self._halves[0](self._embed(next_tokens, 1.0), spans)
        self._halves[1](rows, spans)
        return self._fuse(self._pair(len(next_tokens)))
