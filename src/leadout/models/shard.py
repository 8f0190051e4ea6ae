"""One rank's share of a layer, for tensor parallelism.

Ranks divide the heads and the inner width of every MLP. What a block adds to the
residual stream is then the sum of what it adds on each rank.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from leadout.backends.interface import (
    AttentionWeights,
    Block,
    DeltaSettings,
    DeltaWeights,
    Mlp,
)
from leadout.errors import OptionError
from leadout.models.layout import ModelLayout
from leadout.quant.formats import INT8_BLOCK
from leadout.quant.matrices import Matrix, joined_inputs

_ALL = slice(None)


def check_divisible(layout: ModelLayout, ranks: int) -> None:
    """The memory plan gives every rank an equal part of the cache."""
    for layer in layout.layers:
        if (heads := layer.mixer.cached_heads) % ranks:
            raise OptionError(f"--tensor-parallel-size {ranks} must divide the {heads} KV head(s)")


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1
    # Makes a block add what all its shards add.
    summed: Callable[[Block], Block] = lambda block: block
    # Makes the other ranks run their layers whenever these run.
    leading: Callable[[Block], Block] = lambda layers: layers

    def of_attention(self, weights: AttentionWeights, head_dim: int) -> AttentionWeights:
        if self.ranks == 1:
            return weights
        # A KV head goes with all that belongs to its query heads.
        heads = weights.key.shape[0] // head_dim

        def outputs(matrix: Matrix) -> Matrix:
            return matrix.part(self._share(matrix.shape[0], matrix.shape[0] // heads), _ALL)

        width = weights.output.shape[1]
        if width // self.ranks % INT8_BLOCK:
            raise OptionError(f"{self.ranks} ranks would cut through a block of quantised weights")
        return replace(
            weights,
            query=outputs(weights.query),
            key=outputs(weights.key),
            value=outputs(weights.value),
            gate=weights.gate and outputs(weights.gate),
            output=weights.output.part(_ALL, self._share(width, width // heads)),
        )

    def of_delta_net(
        self, weights: DeltaWeights, settings: DeltaSettings
    ) -> tuple[DeltaWeights, DeltaSettings]:
        """A key head goes with its value heads, which keep their order."""
        if self.ranks == 1:
            return weights, settings
        dim, count = settings.head_dim, settings.key_heads
        keys = range(count)[self._share(count, 1)]
        values = [head for head, key in enumerate(settings.key_of_values) if key in keys]
        heads = [*keys, *(count + key for key in keys), *(2 * count + head for head in values)]
        channels = torch.arange(weights.convolved.shape[0]).view(-1, dim)
        convolved, gated = channels[heads].flatten(), channels[values].flatten()
        run = len(keys) if settings.is_tiled else len(values)
        if run * dim % INT8_BLOCK:
            raise OptionError(f"{self.ranks} ranks would cut through a block of quantised weights")
        runs = (slice(head * dim, (head + run) * dim) for head in values[::run])
        own = replace(
            weights,
            convolved=weights.convolved.part(convolved, _ALL),
            gate=weights.gate.part(gated, _ALL),
            decay=weights.decay.part(torch.tensor(values), _ALL),
            strength=weights.strength.part(torch.tensor(values), _ALL),
            output=joined_inputs([weights.output.part(_ALL, each) for each in runs]),
            convolution=weights.convolution[:, convolved],
            rates=weights.rates[values],
            decay_bias=weights.decay_bias[values],
        )
        return own, replace(settings, key_heads=len(keys), value_heads=len(values))

    def of_mlp(self, mlp: Mlp) -> Mlp:
        if self.ranks == 1:
            return mlp
        inner = self._share(mlp.down.shape[1], INT8_BLOCK)
        return Mlp(mlp.gate.part(inner, _ALL), mlp.up.part(inner, _ALL), mlp.down.part(_ALL, inner))

    def _share(self, width: int, unit: int) -> slice:
        """Whole units, as evenly as they go."""
        if width % unit or (units := width // unit) < self.ranks:
            raise OptionError(
                f"{self.ranks} ranks cannot share {width} channels in units of {unit}"
            )
        first, end = (rank * units // self.ranks for rank in (self.rank, self.rank + 1))
        return slice(first * unit, end * unit)
