"""A layer's keys and values, and copying their pages on the host, which shares their memory."""

from collections.abc import Iterator, Sequence
from typing import cast

import mlx.core as mx
import numpy as np
import torch
from numpy.typing import NDArray

from leadout.backends.mlx import ops, weights
from leadout.backends.mlx.formats import cache_form
from leadout.backends.mlx.graph import Graph
from leadout.backends.mlx.placement import Numbers, Placement
from leadout.backends.paging import PAGE_TOKENS, PagedCache
from leadout.quant.formats import E4M3_MAX

_E8M0_ONE = 127

# Floats, or the codes, scales and perhaps biases of an 8-bit form.
Parts = Sequence[mx.array]


class Store:
    """Keys or values. Each part is [heads * tokens, columns], and an *entry* is a row of it."""

    def __init__(
        self, cache: PagedCache, scale: float, heads: int, head_dim: int, dtype: mx.Dtype
    ) -> None:
        """`scale` is that of an FP8 cache."""
        self._scale = mx.array(scale) if cache.dtype == torch.float8_e4m3fn else None
        is_8_bit = cache.dtype.itemsize == 1
        self.form = cache_form(cache.dtype == torch.int8, head_dim) if is_8_bit else None
        self._rounded = mx.bfloat16 if cache.dtype == torch.bfloat16 else dtype
        self._heads, self._pages, self._dtype = heads, cache.pages, dtype
        self.parts = [
            mx.zeros((heads * cache.pages * PAGE_TOKENS, part.shape[1]), part.dtype)
            for part in self._encode(mx.zeros((1, head_dim), dtype))
        ]
        mx.eval(self.parts)

    def write(self, entries: mx.array, heads: mx.array) -> None:
        for part, encoded in zip(self.parts, self._encode(heads), strict=True):
            part[entries] = encoded

    def gather(self, entries: mx.array) -> mx.array:
        return self.widen([part[entries] for part in self.parts])

    def view(self, tokens: range) -> Parts:
        """Each part as [1, heads, tokens, columns], without a copy."""
        whole = (part.reshape(1, self._heads, -1, part.shape[1]) for part in self.parts)
        return [part[:, :, tokens.start : tokens.stop] for part in whole]

    def widen(self, parts: Parts) -> mx.array:
        return self._scaled(weights.widen(parts, self.form, self._dtype)) if self.form else parts[0]

    def multiply(self, rows: mx.array, parts: Parts, *, transpose: bool) -> mx.array:
        if self.form:
            return weights.multiply(self._scaled(rows), parts, self.form, transpose=transpose)
        return rows @ (parts[0].swapaxes(2, 3) if transpose else parts[0])

    def on_host(self) -> Iterator[NDArray[np.uint8]]:
        """Each part's own memory, as [heads, places, bytes]. Nothing may be queued for it."""
        for part in self.parts:
            yield np.frombuffer(cast(memoryview, part), np.uint8).reshape(
                self._heads, self._pages, -1
            )

    def _scaled(self, values: mx.array) -> mx.array:
        return values if self._scale is None else ops.scaled(values, self._scale)

    def _encode(self, heads: mx.array) -> Parts:
        if self.form and self._scale is not None:
            codes = mx.to_fp8(mx.clip(heads / self._scale, -E4M3_MAX, E4M3_MAX))
            groups = *heads.shape[:-1], heads.shape[-1] // self.form.group_size
            return [codes.view(mx.uint32), mx.full(groups, _E8M0_ONE, mx.uint8)]
        if self.form:
            return mx.quantize(heads, *self.form[:3])
        if self._rounded != self._dtype:
            heads = heads.astype(self._rounded).astype(self._dtype)
        return [heads]


class PageGroup:
    """The layers that share a page table. Those with a window leave each page in its own place."""

    def __init__(self, cache: PagedCache, graph: Graph) -> None:
        self.table: Numbers = cache.page_table.numpy()
        self.tokens = cache.pages * PAGE_TOKENS
        self.placement = Placement(cache.pages)
        self.stores: list[Store] = []
        self._graph = graph

    def arrange(self, sequences: Sequence[Numbers]) -> None:
        """The host moves the pages: a graph that read and then wrote a store would copy it all."""
        if moves := self.placement.arrange(sequences):
            for part in self.on_host():
                for head in part:
                    head[moves.targets] = head[moves.sources]

    def on_host(self) -> Iterator[NDArray[np.uint8]]:
        self._graph.evaluate()
        for store in self.stores:
            yield from store.on_host()

    @property
    def page_bytes(self) -> int:
        return sum(part[:, 0].size for part in self.on_host())

    def copy_out(self, pages: Sequence[int], records: NDArray[np.uint8]) -> None:
        for part, places, columns in self._pairs(pages, records):
            columns[:] = part[:, places]

    def copy_in(self, pages: Sequence[int], records: NDArray[np.uint8]) -> None:
        for part, places, columns in self._pairs(pages, records):
            part[:, places] = columns

    def _pairs(
        self, pages: Sequence[int], rows: NDArray[np.uint8]
    ) -> Iterator[tuple[NDArray[np.uint8], Numbers, NDArray[np.uint8]]]:
        """Each part, the pages' places in it, and its columns of the records in its own shape."""
        places, start = self.placement.places[list(pages)], 0
        for part in self.on_host():
            end = start + part[:, 0].size
            yield part, places, rows[:, start:end].reshape(len(rows), len(part), -1).swapaxes(0, 1)
            start = end
