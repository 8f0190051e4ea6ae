"""What a back end says of its own memory, before any weight is read and without its device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from leadout.checkpoints.stored import StoredMatrix

# In the host's memory, weights and temporaries are handed out from mappings of this size.
MAPPING_BYTES = 256 * 2**20


@dataclass(frozen=True, kw_only=True)
class ExpertsShape:
    count: int
    top_k: int
    inner: int
    # Each distinct input of an expert: its width, and whether it meets integer weights.
    inputs: Sequence[tuple[int, bool]]


class MixerShape(NamedTuple):
    """The outputs of its matrices; 0 for one that it lacks."""

    queries: int
    keys: int
    gates: int
    # Of a delta net, whose queries and keys are among these.
    convolved: int = 0


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    mixer: MixerShape
    shared_inner: int
    experts: ExpertsShape | None


@dataclass(frozen=True, kw_only=True)
class RoundShape:
    """The largest round of a model and its drafter."""

    hidden: int
    vocab_size: int
    layers: Sequence[LayerShape]
    # The width of all the drafter's taps, and the outputs of its own head; 0 without them.
    tapped: int
    draft_vocab_size: int
    rows: int
    logit_rows: int
    requests: int
    w4a4: bool


class MemoryModel(Protocol):
    """Upper estimates. Each back end's `memory` module is one of these."""

    # The default length of a prefill chunk, and then the smaller ones to fall back on.
    PREFILL_CHUNKS: tuple[int, ...]
    # What it keeps in the host's memory besides the program.
    HOST_BYTES: int
    # Whether attention is at least as fast with an 8-bit cache.
    FAST_8_BIT_CACHE: bool
    # What a round may copy of one layer's cache, for each key channel of each token.
    CONTEXT_COPY_BYTES: int

    def matrix_bytes(self, matrix: StoredMatrix, target: str | None, shares: int) -> int:
        """As the format `target`, if it is converted, over all the `shares` that ranks take."""

    def token_bytes(self, dtype: torch.dtype, head_dim: int) -> int:
        """Of a key and a value of one head."""

    def round_bytes(self, shape: RoundShape) -> int: ...
