"""What a back end provides.

Models bind their weights once and get callables back. A callable may return a buffer of its own,
which is valid until its next call, and a block may overwrite the residual stream that it is given.
One thread at a time may use a back end.

A row's result must depend on that row alone: not on the other rows, their number, or the threads.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.page_copy import PageCopier
from leadout.backends.paging import CacheGroup, PagedCache
from leadout.backends.scores import Logprobs
from leadout.backends.transfers import Uploader
from leadout.quant.matrices import BlockMatrix, FloatMatrix, Matrix

# FP32 [rows, width] in a back end's own type: MLX's arrays on `mlx`, and else PyTorch's tensors.
# The models and the engine only pass them on.
Activations = Any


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


@dataclass(frozen=True, kw_only=True)
class AttentionWeights:
    input_norm: Norm
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    # The softplus of its outputs multiplies each head, or each channel.
    gate: Matrix | None = None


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


@dataclass(frozen=True, kw_only=True)
class ExpertSource:
    """What a copy of the routed experts on disk is made from, and the folder of such copies."""

    folder: Path
    checkpoint: Path
    # While this stays the same, so do the experts.
    identity: str
    # The expert of this number, as this back end converts it.
    read: Callable[["Backend", int], Mlp]


@dataclass(frozen=True, kw_only=True)
class Offload:
    """A model's routed experts, of which only some are to be in the device's memory."""

    experts: int
    total_bytes: int
    fast_bytes: int
    # For a slow tier on disk.
    source: ExpertSource | None = None


class ExpertUsage(NamedTuple):
    routed_rows: NDArray[np.int32]  # by expert
    # Experts that were read from the slow tier.
    misses: int
    missed_bytes: int


class ExpertTiers(Protocol):
    """Experts are numbered through all the layers. Where one lives changes no result."""

    @property
    def sizes(self) -> NDArray[np.int64]: ...

    @property
    def fast(self) -> NDArray[np.bool_]: ...

    @property
    def copies(self) -> bool:
        """Whether a swap moves bytes that would not be moved anyway."""

    def take_usage(self) -> ExpertUsage:
        """Since the last call, as of the last wait."""

    def swap(self, arriving: NDArray[np.intp], leaving: NDArray[np.intp]) -> None:
        """Pairs of one size change tiers, for the passes that are queued after this."""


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


# The token of a row that has a NaN, or no finite logit that is allowed.
NO_TOKEN = -1


class Block(Protocol):
    def __call__(self, hidden: Activations, spans: Tensor) -> Activations:
        """The next residual stream. `spans` is int32 [sequences, 4], as `Span`."""


class Taps(NamedTuple):
    """Blocks that only keep their rows."""

    blocks: Sequence[Block]
    # From the number of rows in the last pass to what the blocks kept of it, side by side.
    features: Callable[[int], Activations]


class ContextWriter(Protocol):
    def __call__(self, features: Activations, spans: Tensor) -> None:
        """`features` has the rows of the spans. A row may wait for its page to fill."""

    def flush(self, spans: Tensor) -> None:
        """Write the rows that wait before these spans, which are about to be attended from."""


class RowNorm(Protocol):
    def __call__(self, hidden: Activations, rows: Tensor | None = None) -> Activations:
        """All rows, or those in the int32 tensor `rows`. Never a view of `hidden`."""


class Linear(Protocol):
    def __call__(self, rows: Activations, scale: float = 1.0) -> Activations: ...


class Embedding(Protocol):
    def __call__(self, tokens: Tensor, scale: float) -> Activations: ...


class Backend(Protocol):
    """Weights given to it may be views of a file, so it copies what it keeps."""

    @property
    def description(self) -> str: ...

    @property
    def arithmetic(self) -> str:
        """What decides the bits of its results, besides Leadout's own code and the weights."""

    @property
    def device(self) -> torch.device:
        """Of its batches and page tables."""

    @property
    def uploader(self) -> Uploader | None:
        """What takes weights from their files to its device. Without one, files are mapped."""

    @property
    def is_asynchronous(self) -> bool:
        """Whether calls only queue their work, so that each result that is read stalls a device."""

    @property
    def experts_read(self) -> int:
        """Routed experts multiplied, each counted once a call, as of the last wait."""

    def wait(self) -> None:
        """Return when all the work that is queued has been done."""

    def leave_thread(self) -> None:
        """The last call of a thread that has run rounds, and is about to end."""

    def peak_magnitude(self, matrix: FloatMatrix) -> float: ...

    def to_nvfp4(self, matrix: FloatMatrix, global_scale: float) -> BlockMatrix: ...

    def to_int8(self, matrix: FloatMatrix) -> BlockMatrix: ...

    def embedding(self, table: Matrix) -> Embedding: ...

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        """An embedding and a head that share one copy of the matrix."""

    def norm(self, norm: Norm | None) -> RowNorm:
        """Without a norm, it only copies."""

    def linear(self, matrix: Matrix) -> Linear: ...

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> Block: ...

    def page_copier(self, attentions: Mapping[CacheGroup, Sequence[Block]]) -> PageCopier:
        """For the caches of all its attention blocks, which are given by group."""

    def offload(self, offload: Offload, mlps: Iterable[Mlp]) -> ExpertTiers:
        """Before any layer is bound; the result is ready once all are.

        The experts are read from `mlps` or from each layer's own, or not at all.
        """

    def feed_forward(
        self, norm: Norm, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        """`shared` is the MLP that every row takes: a shared expert, or a dense layer's.

        The block takes any rows, and does not look at the spans.
        """

    def taps(self, norms: Sequence[Norm | None], max_rows: int, width: int) -> Taps:
        """A block for each norm, through which it passes the rows that it keeps."""

    def context_writer(
        self, fuse: Matrix, norm: Norm, layers: Sequence[Block], *, through_input_norms: bool
    ) -> ContextWriter:
        """Caches, in each attention block of `layers`, keys and values of norm(fuse(features))."""

    def chain(self, blocks: Sequence[Block]) -> Block:
        """Blocks, one after the other, as a single call.

        On a GPU it may be a CUDA graph, whose blocks get rows that belong to no span as padding.
        """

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
