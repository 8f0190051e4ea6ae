"""What a reply says of each token's chances. Front ends import it, so it does without PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Logprobs:
    """Log-probabilities of the model's own distribution, before any sampling option."""

    chosen: float
    # One more than the number of tokens that are likelier than the chosen one.
    rank: int
    top: Sequence[tuple[int, float]]
