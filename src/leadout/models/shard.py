"""One rank's share of a layer, for tensor parallelism.

Ranks divide the attention heads and the inner width of every MLP. What a block adds to the
residual stream is then the sum of what it adds on each rank.
"""

from dataclasses import dataclass, replace

from leadout.backends.interface import AttentionWeights, Mlp
from leadout.checkpoints.formats import INT8_BLOCK, Matrix
from leadout.errors import OptionError

_ALL = slice(None)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def of_attention(self, weights: AttentionWeights, head_dim: int) -> AttentionWeights:
        if self.ranks == 1:
            return weights
        return replace(
            weights,
            query=self._outputs(weights.query, head_dim),
            key=self._outputs(weights.key, head_dim),
            value=self._outputs(weights.value, head_dim),
            gate=weights.gate and self._outputs(weights.gate, 1),
            output=self._inputs(weights.output),
        )

    def of_mlp(self, mlp: Mlp) -> Mlp:
        if self.ranks == 1:
            return mlp
        return Mlp(self._outputs(mlp.gate, 1), self._outputs(mlp.up, 1), self._inputs(mlp.down))

    def _outputs(self, matrix: Matrix, unit: int) -> Matrix:
        return matrix.part(self._share(matrix.shape[0], unit), _ALL)

    def _inputs(self, matrix: Matrix) -> Matrix:
        return matrix.part(_ALL, self._share(matrix.shape[1], INT8_BLOCK))

    def _share(self, width: int, unit: int) -> slice:
        if width % (unit * self.ranks):
            raise OptionError(
                f"{self.ranks} ranks cannot share {width} channels in units of {unit}"
            )
        return slice(self.rank * width // self.ranks, (self.rank + 1) * width // self.ranks)
