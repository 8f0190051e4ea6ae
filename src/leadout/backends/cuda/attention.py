"""The attention half of a layer, with its cache, and a drafter's context."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leadout.backends.cuda.device import Device, power_of_two
from leadout.backends.cuda.kernels import attention as kernels
from leadout.backends.cuda.products import Projections
from leadout.backends.cuda.stream import Residual, Update, own_norm, write_rows
from leadout.backends.interface import (
    PAGE_TOKENS,
    AttentionSettings,
    AttentionWeights,
    Norm,
    PagedCache,
)
from leadout.checkpoints.formats import Matrix
from leadout.errors import OptionError

# With 8 key heads, that is 256 programs at one row.
_MOST_LANES = 32
_UNLIMITED = 2**30
_MERGED_AT_ONCE = 4


def check_head_dim(head_dim: int) -> None:
    if head_dim % 16 or head_dim > 256:
        raise OptionError(
            "the cuda back end needs heads whose width is a multiple of 16 up to 256, and this "
            f"model's is {head_dim}; use --backend reference"
        )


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
        check_head_dim(dim := settings.head_dim)
        assert cache.dtype in (torch.bfloat16, torch.float8_e4m3fn)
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
        self._keys, self._values = (
            torch.zeros(size, dtype=cache.dtype, device=device.place) for _ in range(2)
        )
        reach = (settings.window or _UNLIMITED) - 1
        self._reach = reach, 0 if settings.causal else reach
        self._lanes = min(-(-reach // (kernels.RUN_PAGES.value * PAGE_TOKENS)) + 1, _MOST_LANES)

    def update(self, normed: Tensor, spans: Tensor) -> Update:
        device, cache, rows, dim = self.device, self._cache, len(normed), self._settings.head_dim
        # FP8 widens to FP16 in one instruction.
        query_type = torch.bfloat16 if cache.dtype == torch.bfloat16 else torch.float16
        queries = device.empty(rows, self._heads, dim, dtype=query_type)
        gates = device.empty(rows, self._heads, self._gates) if self._gates else None
        self._prepare(self._inputs(normed), self._inputs.columns[1:4], spans, queries, gates)

        group = self._heads // self._kv_heads
        shared = rows <= device.card.few_rows
        shares = rows * self._heads * self._lanes
        states, totals = (device.empty(shares, each) if shared else None for each in (2, dim))
        attended = device.empty(rows, self._heads * dim, dtype=torch.bfloat16)
        tiles = rows * group // kernels.QUERIES.value + len(spans)
        score_scale = self._settings.score_scale * cache.key_scale * math.log2(math.e)
        device.launch(
            kernels.attend,
            (tiles, self._kv_heads, self._lanes if shared else 1),
            *(queries, gates, self._keys, self._values, spans, len(spans)),
            *(cache.page_table, cache.page_table.stride(0), attended, states, totals),
            *(group, *self._reach, self._lanes, score_scale, float(cache.value_scale)),
            *(self._gates, dim, power_of_two(dim)),
            stages=5 if dim <= 128 else 3,
        )
        if shared:
            device.launch(
                kernels.merge_lanes,
                (-(-rows * self._heads // _MERGED_AT_ONCE),),
                *(states, totals, gates, attended, rows * self._heads, float(cache.value_scale)),
                *(self._lanes, self._gates, dim, power_of_two(dim), _MERGED_AT_ONCE),
            )
        return Update(self._output(attended), scale=self._output_scale)

    def write_context(self, normed: Tensor, spans: Tensor) -> None:
        inputs = self._context_inputs
        self._prepare(inputs(normed), inputs.columns, spans, None, None)

    def _prepare(
        self,
        sums: Tensor,
        columns: Sequence[int],
        spans: Tensor,
        queries: Tensor | None,
        gates: Tensor | None,
    ) -> None:
        """`columns` are where the keys, the values and the gates start."""
        cache, dim, rotary = self._cache, self._settings.head_dim, self._settings.rotary
        group = 0 if queries is None else self._heads // self._kv_heads
        self.device.launch(
            kernels.prepare_heads,
            (sums.shape[1], self._kv_heads),
            *(sums, len(sums), sums.stride(0), sums.stride(1), *columns),
            *(self._norms, *self._epsilons, self._frequencies, float(rotary.amplitude)),
            *(spans, len(spans), cache.page_table, cache.page_table.stride(0)),
            *(self._keys, self._values, float(cache.key_scale), float(cache.value_scale)),
            *(queries, gates, group, 0 if gates is None else self._gates, dim),
            *(len(rotary.frequencies), power_of_two(group + 2), power_of_two(dim)),
            warps=min(power_of_two(group + 2), 8),
        )


class Context:
    """Writes at once. Its launches are queued while the target's pass is still running."""

    def __init__(
        self,
        device: Device,
        run: int,
        fuse: Matrix,
        norm: Norm,
        layers: Sequence[Attention],
        through_input_norms: bool,
    ) -> None:
        self._device = device
        self._fuse = Projections.bind(device, [fuse], run)
        self._norm = own_norm(device, norm)
        self._layers = layers
        self._through_input_norms = through_input_norms

    def __call__(self, features: Tensor, spans: Tensor) -> None:
        device = self._device
        context = device.empty(len(features), len(self._norm.weight))
        normed = torch.empty_like(context, dtype=torch.bfloat16)
        out = context if self._through_input_norms else normed
        write_rows(device, None, out, self._norm, update=Update(self._fuse(features.bfloat16())))
        for layer in self._layers:
            if self._through_input_norms:
                write_rows(device, context, normed, layer.norm)
            layer.write_context(normed, spans)

    def flush(self, spans: Tensor) -> None:
        """Nothing ever waits."""
