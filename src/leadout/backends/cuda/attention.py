"""The attention half of a layer, with its cache."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leadout.backends.cuda.device import Device, power_of_two
from leadout.backends.cuda.kernels import attention as kernels
from leadout.backends.cuda.products import Projections
from leadout.backends.cuda.requirements import head_fault
from leadout.backends.cuda.residual import PartialSums, Residual, advance
from leadout.backends.interface import AttentionSettings, AttentionWeights
from leadout.backends.paging import PAGE_TOKENS, PagedCache
from leadout.errors import OptionError

# With 8 key heads, that is 256 programs at one row.
_MOST_LANES = 32
_UNLIMITED = 2**30
# Pages in a run, as exponents of 2. A window is short, and needs short runs to fill a card.
_FULL_RUN_SHIFT, _LEAST_WINDOW_RUN_SHIFT = 3, 1
# Older cards cannot convert FP8, so their kernels take such a cache as bytes.
_OLDEST_WITH_FP8 = (8, 9)
# By the cache's type. FP8 widens to FP16 in one instruction.
_QUERY_TYPES = {
    torch.bfloat16: torch.bfloat16,
    torch.float8_e4m3fn: torch.float16,
    torch.int8: torch.int8,
}


class Queries(NamedTuple):
    values: Tensor
    scales: Tensor | None  # of each head, if they are int8


class Attention(Residual):
    def __init__(
        self,
        device: Device,
        run: int,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> None:
        super().__init__(device, weights.input_norm)
        if reason := head_fault(dim := settings.head_dim):  # tools bind layers without a plan
            raise OptionError(f"the cuda back end cannot run this: {reason}; use --backend cpu")
        self._settings, self._cache, self._output_scale = settings, cache, output_scale
        self._heads, self._kv_heads = weights.query.shape[0] // dim, weights.key.shape[0] // dim
        self._gates = weights.gate.shape[0] // self._heads if weights.gate else 0
        matrices = [weights.query, weights.key, weights.value, weights.gate]
        self._inputs = Projections.bind(device, [each for each in matrices if each], run)
        self._context_inputs = self._inputs.between(1, 3)
        self._output = Projections.bind(device, [weights.output], run)

        norms = weights.query_norm, weights.key_norm
        self._norms = torch.stack(
            [device.floats(each.weight if each else torch.ones(dim)) for each in norms]
        )
        self._epsilons = [float(norm.epsilon) if norm else -1.0 for norm in norms]
        # Negative for a pair's first channel, whose partner is subtracted.
        frequencies = torch.tensor(settings.rotary.frequencies)
        self._frequencies = device.floats(torch.cat([-frequencies, frequencies]))
        size = cache.pages * PAGE_TOKENS * self._kv_heads * dim
        as_bytes = cache.dtype == torch.float8_e4m3fn and device.card.capability < _OLDEST_WITH_FP8
        self._keys, self._values = (
            device.empty(size, dtype=torch.uint8 if as_bytes else cache.dtype).zero_()
            for _ in range(2)
        )
        self._scales = None
        if cache.dtype == torch.int8:
            self._scales = device.empty(cache.pages, self._kv_heads, 2, PAGE_TOKENS).zero_()
        reach = (settings.window or _UNLIMITED) - 1
        self._reach = reach, 0 if settings.causal else reach
        # An integer product takes at least 32 channels.
        self._dim_block = max(power_of_two(dim), 32 if cache.dtype == torch.int8 else 16)
        self._group = self._heads // self._kv_heads
        self._lanes, self._run_shift = _MOST_LANES, _FULL_RUN_SHIFT
        if settings.window:
            self._lanes, self._run_shift = _window_lanes(sum(self._reach), self._group)
        most_tiles = self._tiles(device.card.few_rows, device.card.few_rows)
        self._arrivals = device.empty(most_tiles, self._kv_heads, dtype=torch.int32).zero_()
        parts = [self._keys, self._values, *([] if self._scales is None else [self._scales])]
        self.pages = [part.view(torch.uint8).view(cache.pages, -1) for part in parts]

    def update(self, normed: Tensor, spans: Tensor) -> PartialSums:
        device, rows, queries = self.device, len(normed), self.empty_queries(len(normed))
        gates = device.empty(rows, self._heads, self._gates) if self._gates else None
        self._prepare(self._inputs(normed), self._inputs.columns[1:4], spans, queries, gates)

        return PartialSums(
            self._output(self.attend(queries, gates, spans)), scale=self._output_scale
        )

    def empty_queries(self, rows: int) -> Queries:
        device, dim = self.device, self._settings.head_dim
        values = device.empty(rows, self._heads, dim, dtype=_QUERY_TYPES[self._cache.dtype])
        return Queries(values, None if self._scales is None else device.empty(rows, self._heads))

    def attend(self, queries: Queries, gates: Tensor | None, spans: Tensor) -> Tensor:
        """From [rows, heads, channels] to BF16 [rows, heads * channels]."""
        device, cache, (rows, _, dim) = self.device, self._cache, queries.values.shape
        # A window is short enough for one program, once its tiles alone fill the card.
        tiles = self._tiles(rows, len(spans))
        fills_card = self._settings.window and tiles * self._kv_heads >= device.card.multiprocessors
        shared = rows <= device.card.few_rows and not fills_card
        shares = rows * self._heads * self._lanes
        scratch = (
            (device.empty(shares, 2), device.empty(shares, dim), self._arrivals)
            if shared
            else (None,) * 3
        )
        attended = device.empty(rows, self._heads * dim, dtype=torch.bfloat16)
        score_scale = self._settings.score_scale * cache.key_scale * math.log2(math.e)
        device.within_shared_memory(
            lambda fewer_stages: device.launch(
                kernels.attend,
                (tiles, self._kv_heads, self._lanes if shared else 1),
                *(*queries, gates, self._keys, self._values, self._scales, spans, len(spans)),
                *(cache.page_table, cache.page_table.stride(0), attended, *scratch),
                *(self._group, *self._reach, self._lanes, self._run_shift, score_scale),
                *(float(cache.value_scale), self._gates, dim, self._dim_block),
                stages=max((5 if dim <= 128 else 3) - fewer_stages, 1),
                greedy=True,
            )
        )
        return attended

    def write_context(self, rows: Tensor, spans: Tensor, *, normalize: bool) -> None:
        source = advance(self.device, rows, None, None, self) if normalize else rows.bfloat16()
        self._prepare(self._context_inputs(source), self._context_inputs.columns, spans, None, None)

    def _tiles(self, rows: int, sequences: int) -> int:
        """Enough for any lengths of the sequences."""
        return int(rows * self._group // kernels.QUERIES.value) + sequences

    def _prepare(
        self,
        sums: Tensor,
        columns: Sequence[int],
        spans: Tensor,
        queries: Queries | None,
        gates: Tensor | None,
    ) -> None:
        """`columns` are where the keys, the values and the gates start."""
        cache, dim, rotary = self._cache, self._settings.head_dim, self._settings.rotary
        group = 0 if queries is None else self._group
        self.device.launch(
            kernels.prepare_heads,
            (sums.shape[1], self._kv_heads),
            *(sums, len(sums), sums.stride(0), sums.stride(1), *columns),
            *(self._norms, *self._epsilons, self._frequencies, float(rotary.amplitude)),
            *(spans, len(spans), cache.page_table, cache.page_table.stride(0)),
            *(
                self._keys,
                self._values,
                self._scales,
                float(cache.key_scale),
                float(cache.value_scale),
            ),
            *(queries or (None, None)),
            *(gates, group, 0 if gates is None else self._gates),
            *(self._settings.gate_function == "sigmoid", dim),
            *(len(rotary.frequencies), power_of_two(group + 2), power_of_two(dim)),
            warps=min(power_of_two(group + 2), 8),
            greedy=sums.shape[1] <= self.device.card.few_rows,
        )


def _window_lanes(reach: int, group: int) -> tuple[int, int]:
    """The lanes and the shortest runs such that each run that a tile sees has its own lane."""
    furthest_apart = reach + -(-(kernels.QUERIES.value - 1) // group)
    for run_shift in itertools.count(_LEAST_WINDOW_RUN_SHIFT):
        if (lanes := -(-furthest_apart // (PAGE_TOKENS << run_shift)) + 1) <= _MOST_LANES:
            break
    return lanes, run_shift
