"""Running a model over fixed text with one layer in memory at a time.

All the text passes a layer before the next is read, so the model may be larger than the machine.
A row's result depends on that row alone, so it equals what the decoder gives.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from leadout.backends.batch import Batch, BatchBuffer, Segment
from leadout.backends.interface import Backend, Block
from leadout.backends.paging import PAGE_TOKENS, STATE, PagedCache
from leadout.errors import CheckpointError
from leadout.models.binding import Binder
from leadout.models.layout import LayerLayout, ModelLayout
from leadout.models.precision import Conversion, matrices, shared_role

# Called with the bytes that are done, and their total.
Progress = Callable[[int, int], None]
# From the name of a stage to a display of its progress.
Display = Callable[[str], AbstractContextManager[Progress]]

_CHUNK_ROWS = 512


class Tally:
    """Adds up sizes for a `Progress`."""

    def __init__(self, progress: Progress, total_bytes: int) -> None:
        self._progress, self._total_bytes, self._done_bytes = progress, total_bytes, 0

    def __call__(self, size: int) -> None:
        self._done_bytes += size
        self._progress(self._done_bytes, self._total_bytes)


class Sweep:
    """`hidden` is the residual stream of all the sequences, one after the other."""

    def __init__(
        self,
        layout: ModelLayout,
        sequences: Sequence[Sequence[int]],
        backend: Backend,
        progress: Progress,
        conversion: Conversion | None = None,
        cache_dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        if (largest := max(map(max, sequences))) >= layout.vocab_size:
            raise CheckpointError(
                f"the tokenizer gives the token {largest}, but the model has {layout.vocab_size}"
            )
        pages = -(-max(map(len, sequences)) // PAGE_TOKENS)
        table = torch.arange(pages, dtype=torch.int32, device=backend.device)[None]
        cache = PagedCache(page_table=table, pages=pages, dtype=cache_dtype)
        # Each sequence starts from nothing, and no snapshot is taken.
        states = PagedCache(page_table=torch.zeros_like(table), pages=1, dtype=cache_dtype)
        self._layout, self._sequences = layout, sequences
        self._buffer = BatchBuffer(_CHUNK_ROWS, backend.device)
        self._binder = Binder(
            backend=backend,
            caches={layer.mixer.cache_group: cache for layer in layout.layers} | {STATE: states},
            conversion=conversion or Conversion(),
            on_read=Tally(progress, sum(matrix.nbytes for matrix, _ in matrices(layout))),
        )
        rows = sum(map(len, sequences))
        self.hidden = torch.empty(rows, layout.hidden_size, device=backend.device)
        embed = self._binder.embedding(layout.embedding)
        for hidden, batch in self._batches():
            hidden.copy_(embed(batch.tokens, layout.embedding_scale))

    def attend(self, layer: LayerLayout) -> None:
        self._apply(self._binder.mixer(layer.mixer, self._layout.residual_scale))

    def feed_forward(self, layer: LayerLayout) -> None:
        layout = self._layout
        self._apply(self._binder.feed_forward(layer, shared_role(layout), layout.residual_scale))

    def head(self) -> Callable[[Tensor], Tensor]:
        """From rows of `hidden` to their logits, which are valid until the next call."""
        layout = self._layout
        norm, linear = self._binder.norm(layout.final_norm), self._binder.linear(layout.head)
        return lambda rows: linear(norm(rows), layout.logit_scale)

    def _apply(self, block: Block) -> None:
        for hidden, batch in self._batches():
            hidden.copy_(block(hidden, batch.spans))

    def _batches(self) -> Iterator[tuple[Tensor, Batch]]:
        first_row = 0
        for tokens in self._sequences:
            for position in range(0, len(tokens), _CHUNK_ROWS):
                chunk = tokens[position : position + _CHUNK_ROWS]
                rows = self.hidden[first_row : first_row + len(chunk)]
                yield rows, self._buffer.fill([Segment(0, position, chunk, 0)])
                first_row += len(chunk)
