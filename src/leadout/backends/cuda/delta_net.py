"""A gated delta net, with its states."""

import torch
from torch import Tensor

from leadout.backends.cuda.device import Device, power_of_two
from leadout.backends.cuda.kernels import delta_net as kernels
from leadout.backends.cuda.products import Projections
from leadout.backends.cuda.residual import PartialSums, Residual, own_norm
from leadout.backends.interface import DeltaSettings, DeltaWeights
from leadout.backends.paging import PagedCache


class DeltaNet(Residual):
    def __init__(
        self,
        device: Device,
        run: int,
        weights: DeltaWeights,
        settings: DeltaSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> None:
        super().__init__(device, weights.input_norm)
        self._settings, self._cache, self._output_scale = settings, cache, output_scale
        matrices = weights.convolved, weights.gate, weights.decay, weights.strength
        self._inputs = Projections.bind(device, matrices, run)
        self._output = Projections.bind(device, [weights.output], run)
        vectors = weights.convolution, weights.rates, weights.decay_bias
        self._vectors = list(map(device.floats, vectors))
        self._output_norm = own_norm(device, weights.output_norm)

        self._row_size = weights.convolved.shape[0] + 2 * settings.value_heads
        size = settings.value_heads * settings.head_dim**2 + kernels.EARLIER.value * self._row_size
        slots = len(cache.page_table)
        self._pages = device.empty(cache.pages, size).zero_()
        self._slots = device.empty(slots, size + cache.draft_rows * self._row_size).zero_()
        self._held = device.empty(slots, dtype=torch.int32).zero_()
        self.pages = [self._pages.view(torch.uint8)]

    def update(self, normed: Tensor, spans: Tensor) -> PartialSums:
        return PartialSums(self._output(self._gated(normed, spans)), scale=self._output_scale)

    def _gated(self, normed: Tensor, spans: Tensor) -> Tensor:
        device, cache, settings, rows = self.device, self._cache, self._settings, len(normed)
        keys, values, dim = settings.key_heads, settings.value_heads, settings.head_dim
        sums, (_, gate_column, *factor_columns, _) = self._inputs(normed), self._inputs.columns
        projected = sums, len(sums), sums.stride(0), sums.stride(1)
        table = cache.page_table, cache.page_table.stride(0)
        states, dims = (self._pages, self._slots, self._held), (dim, power_of_two(dim))
        prepared = device.empty(rows + len(spans) * cache.draft_rows, self._row_size)
        results = device.empty(rows, values * dim)
        gated = device.empty(rows, values * dim, dtype=torch.bfloat16)
        device.launch(
            kernels.prepare_rows,
            (rows, 2 * keys + values),
            *(*projected, *factor_columns, *self._vectors, spans, len(spans), *table, *states),
            *(prepared, rows, cache.draft_rows, keys, values, *dims),
            warps=1,
        )
        device.launch(
            kernels.scan,
            (dim // kernels.COLUMNS.value, values, len(spans)),
            *(prepared, results, spans, *table, *states, rows, cache.draft_rows, keys),
            *(int(settings.is_tiled), *dims),
            warps=1,
            greedy=True,
        )
        device.launch(
            kernels.finish_rows,
            (rows, 2 * keys + values),
            *(*projected, gate_column, prepared, results),
            *(self._output_norm.weight, self._output_norm.epsilon, spans, len(spans), *states[1:]),
            *(gated, cache.draft_rows, values, *dims),
            warps=1,
        )
        return gated
