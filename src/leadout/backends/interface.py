"""What a back end provides.

Models bind their weights once and get callables back. A callable may return a buffer of its own,
which is valid until its next call, and a block may overwrite the residual stream that it is given.
One thread at a time may use a back end.

A row's result must depend on that row alone: not on the other rows, their number, or the threads.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.converter import Converter
from leadout.backends.memory import RoundShape
from leadout.backends.page_copy import PageCopier
from leadout.backends.paging import CacheGroup, PagedCache
from leadout.backends.scores import Logprobs
from leadout.quant.matrices import Matrix

# FP32 [rows, width] in a back end's own type: MLX's arrays on `mlx`, and else PyTorch's tensors.
# The models and the engine only pass them on.
Activations = Any

# The rows that a delta net's convolution sees, and what it adds to a head's sum of squares.
DELTA_TAPS, DELTA_EPSILON = 4, 1e-6


class Span(NamedTuple):
    """One sequence's consecutive rows in a round."""

    first_row: int
    rows: int
    first_position: int
    slot: int  # its row of the page tables


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """Channel i turns with channel i + len(frequencies); later channels stay as they are."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0


@dataclass(frozen=True, kw_only=True)
class AttentionSettings:
    head_dim: int
    rotary: Rotary
    score_scale: float
    # A row sees the keys that are fewer than this many positions away.
    window: int | None = None
    # Without it, a row also sees the later rows of its span.
    causal: bool = True
    # Whether it is a drafter's, and so is given rows through `write_context`.
    has_context: bool = False
    gate_function: Literal["softplus", "sigmoid"] = "softplus"


@dataclass(frozen=True, kw_only=True)
class AttentionWeights:
    input_norm: Norm | None
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    # Through the gate function, its outputs multiply each head, or each channel.
    gate: Matrix | None = None


@dataclass(frozen=True, kw_only=True)
class DeltaSettings:
    head_dim: int
    key_heads: int
    value_heads: int
    # Whether value head j has key head j % `key_heads`. Else consecutive ones share a key head.
    is_tiled: bool = False

    @property
    def key_of_values(self) -> list[int]:
        heads, group = range(self.value_heads), self.value_heads // self.key_heads
        return [head % self.key_heads if self.is_tiled else head // group for head in heads]


@dataclass(frozen=True, kw_only=True)
class DeltaWeights:
    """A gated delta net. Each value head has a state S, which every row changes in turn:

    S *= exp(rate * softplus(decay + decay_bias))
    S += outer(key, sigmoid(strength) * (value - key @ S))
    result = output_norm(query @ S) * silu(gate)
    """

    input_norm: Norm
    # All the queries, then the keys, then the values. They pass a convolution over the latest rows
    # and a SiLU. Keys are then scaled to length 1, and queries to `head_dim` ** -0.5.
    convolved: Matrix
    gate: Matrix
    decay: Matrix
    strength: Matrix
    output: Matrix
    convolution: Tensor  # [DELTA_TAPS, channels], the oldest row's first
    rates: Tensor
    decay_bias: Tensor
    output_norm: Norm


@dataclass(frozen=True)
class Mlp:
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True, kw_only=True)
class Routing:
    top_k: int
    score: Literal["softmax", "sigmoid"]
    # Whether the chosen scores are divided by their sum before `scale` applies.
    normalize: bool
    scale: float = 1.0
    softcap: float = 0.0


@dataclass(frozen=True)
class Experts:
    routing: Routing
    router: Matrix
    # Added to the scores to choose the experts, but not to weigh them.
    selection_bias: Tensor | None
    # Read from disk as it is iterated, once.
    mlps: Iterable[Mlp]
    # The sigmoid of its one output weighs the shared MLP.
    shared_gate: Matrix | None = None
    # Whether they are among those that `Offloading.offload` was told of, if it was called.
    may_offload: bool = True


class Pick(NamedTuple):
    """How to choose a token from one row of logits."""

    row: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: int = 0
    # Distinct tokens, and for each a bias, a repetition penalty and a shift, applied in that order.
    edited: NDArray[np.int32] | None = None
    edits: NDArray[np.float32] | None = None
    # A bit for each token, the lowest first. Tokens past its end are not allowed.
    allowed: NDArray[np.int32] | None = None
    # The token to take whatever the logits say.
    forced: int | None = None
    # With it, the token's log-probability is wanted, and those of this many of the likeliest.
    logprobs: int | None = None


class Picked(NamedTuple):
    token: int
    # Its probability under the pick's options, if that was asked for.
    confidence: float
    logprobs: Logprobs | None = None


class Ranking(NamedTuple):
    """The highest logits of each row, in no order. A row with a NaN has no finite total."""

    columns: NDArray[np.int32]  # [rows, count]
    logits: NDArray[np.float32]
    # The log-sum-exp of each whole row.
    totals: NDArray[np.float32]


# The token of a row that has a NaN, or no finite logit that is allowed.
NO_TOKEN = -1


class PassInterruptedError(Exception):
    """Only some of the layers have run, so nothing that the pass has cached may be used."""


class Block(Protocol):
    def __call__(self, hidden: Activations, spans: Tensor) -> Activations:
        """The next residual stream. `spans` is int32 [sequences, 4], as `Span`."""


class AttentionBlock(Block, Protocol):
    def write_context(self, rows: Activations, spans: Tensor, *, normalize: bool) -> None:
        """Cache the keys and values of these rows, or of their input norm, and attend from none."""


class Taps(NamedTuple):
    """Blocks that only keep their rows."""

    blocks: Sequence[Block]
    # From the number of rows in the last pass to what the blocks kept of it, side by side.
    # On `cuda` that is in BF16, which a `Linear` takes too.
    features: Callable[[int], Activations]


class RowNorm(Protocol):
    def __call__(self, hidden: Activations, rows: Tensor | None = None) -> Activations:
        """All rows, or those in the int32 tensor `rows`. Never a view of `hidden`."""


class Linear(Protocol):
    def __call__(self, rows: Activations, scale: float = 1.0) -> Activations: ...


class Embedding(Protocol):
    def __call__(self, tokens: Tensor, scale: float) -> Activations: ...


class Convolution(Protocol):
    def __call__(
        self,
        rows: Activations,
        kernels: Activations,
        spans: Tensor,
        less: Activations | None = None,
        onto: Activations | None = None,
    ) -> Activations:
        """`onto` plus the convolution of `rows` minus `less`. The last two come together.

        Row r sums, over taps t, row r - t of its span times a weight for each channel. That weight
        is the base's plus row r's own for the channel's group. `kernels` holds the latter, as
        [rows, 2 sides * taps * groups].
        """


class Backend(Protocol):
    """Weights given to it may be views of a file, so it copies what it keeps."""

    description: str
    # What decides the bits of its results, besides Leadout's own code and the weights.
    arithmetic: str
    # Of its batches and page tables.
    device: torch.device
    # Whether calls only queue their work, so that each result that is read stalls a device.
    is_asynchronous: bool
    converter: Converter

    @property
    def experts_read(self) -> int:
        """Routed experts multiplied, each counted once a call, as of the last wait."""

    def wait(self) -> None:
        """Return when all the work that is queued has been done."""

    def interrupt(self, stop: bool) -> None:
        """While `stop` holds, blocks may raise `PassInterruptedError`. Any thread may call it."""
        return

    def bind_workspace(self, shape: RoundShape) -> None:
        """Takes the memory for the largest round. Every chain must have run once."""
        return

    def leave_thread(self) -> None:
        """The last call of a thread that has run rounds, and is about to end."""
        return

    def embedding(self, table: Matrix) -> Embedding:
        return self.tied(table)[0]

    def linear(self, matrix: Matrix) -> Linear:
        return self.tied(matrix)[1]

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        """An embedding and a head that share one copy of the matrix."""

    def norm(self, norm: Norm | None) -> RowNorm:
        """Without a norm, it only copies."""

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> AttentionBlock: ...

    def delta_net(
        self, weights: DeltaWeights, settings: DeltaSettings, cache: PagedCache, output_scale: float
    ) -> Block:
        """A slot's span must begin at its start, or after a row of its last span that held.

        The state is kept as it was after a span's first row, with the inputs of the other rows. The
        next pass takes it through those of them that held, with the very same arithmetic.
        """

    def page_copier(self, mixers: Mapping[CacheGroup, Sequence[Block]]) -> PageCopier:
        """For the caches of all its attention blocks and delta nets, which are given by group."""

    def feed_forward(
        self, norm: Norm | None, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        """`shared` is the MLP that every row takes: a shared expert, or a dense layer's.

        The block takes any rows, and does not look at the spans.
        """

    def convolution(self, base: Tensor, side: int) -> Convolution:
        """One side of DFlash2's. `base` is [2 sides, taps, width]."""

    def taps(self, norms: Sequence[Norm | None], max_rows: int, width: int) -> Taps:
        """A block for each norm, through which it passes the rows that it keeps."""

    def chain(self, blocks: Sequence[Block]) -> Block:
        """Blocks, one after the other, as a single call.

        On a GPU it may be a CUDA graph, whose blocks get rows that belong to no span as padding.
        """

        def run(hidden: Activations, spans: Tensor) -> Activations:
            for block in blocks:
                hidden = block(hidden, spans)
            return hidden

        return run

    def pick(
        self,
        logits: Activations,
        picks: Sequence[Pick],
        *,
        tokens: Tensor | None = None,
        confidence: bool = False,
    ) -> Sequence[Picked]:
        """A token for each pick. Reading the first of any call's results is a `wait`.

        `tokens` (int32) names the columns of a reduced vocabulary, whose picks may have only the
        options of the distribution. The logits are left as they are.
        """

    def draw(self, logits: Activations, picks: Sequence[Pick]) -> tuple[Sequence[Picked], Tensor]:
        """Picks with their confidence, and their tokens for an embedding, with 0 for `NO_TOKEN`.

        On `cuda` it waits for nothing, so a chain of drafts is read once, at its end.
        """
        picked = self.pick(logits, picks, confidence=True)
        tokens = np.array([max(each.token, 0) for each in picked], np.int32)
        return picked, torch.from_numpy(tokens).to(self.device)

    def rank(self, logits: Activations, count: int) -> Callable[[], Ranking]:
        """It is queued like a pick, and the function that it returns reads it."""

    def fetch(self, rows: Activations) -> Callable[[], NDArray[np.float32]]:
        """A copy for the host, queued and read in the same way."""
