"""The start-up self-check.

Before the first block of each kind is bound, a small one of that kind, with random weights, is
compared with the reference back end, in a prefill and in rounds.
"""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor

from leadout.backends.checking.judging import (
    SHORT_ROWS,
    TOLERANCE,
    Build,
    MismatchError,
    require_close,
    require_same_picks,
    rounds_equal_prefill,
    spans_of,
    whole_spans,
)
from leadout.backends.checking.kinds import AttentionKind, MlpKind
from leadout.backends.checking.samples import Samples
from leadout.backends.coding import Coding, coding_of
from leadout.backends.interface import (
    AttentionSettings,
    AttentionWeights,
    Backend,
    Block,
    Embedding,
    Experts,
    Linear,
    Mlp,
    Norm,
)
from leadout.backends.mlx.backend import MlxBackend
from leadout.backends.paging import PagedCache
from leadout.backends.reference.backend import ReferenceBackend
from leadout.errors import SelfCheckError
from leadout.quant.matrices import Matrix

log = logging.getLogger(__name__)

# Enough for the kernels of a prefill, in both sequences.
_ROWS = 72 + SHORT_ROWS
_WIDTH = 512
# The int8 cache is rounded in MLX's own way, so both sides have an error of their own.
_INT8_TOLERANCE = 0.05


class CheckedBackend(MlxBackend):
    """Binding raises `SelfCheckError` for a kind of block that MLX computes wrongly."""

    def __init__(self, dtype: mx.Dtype | None = None) -> None:
        super().__init__(dtype)
        self._unchecked = MlxBackend(dtype)
        self._reference = ReferenceBackend(torch.device("cpu"))
        self._seen: set[Hashable] = set()
        # The blocks whose rounds were close to their prefill, but not equal to it.
        self.not_bit_equal: list[str] = []
        with self._checking("sampling"):
            require_same_picks(self._unchecked, self._reference, mx.array)

    def embedding(self, table: Matrix) -> Embedding:
        self._check_matrix(coding_of(table))
        return super().embedding(table)

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        self._check_matrix(coding_of(table))
        return super().tied(table)

    def linear(self, matrix: Matrix) -> Linear:
        self._check_matrix(coding_of(matrix))
        return super().linear(matrix)

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> Block:
        if self._is_new(kind := AttentionKind.of(weights, settings, cache, _ROWS)):
            hidden = Samples(seed=2).normal(kind.rows, kind.width)
            tolerance = _INT8_TOLERANCE if cache.dtype == torch.int8 else kind.tolerance
            self._compare("attention", kind.build, hidden, tolerance)
        return super().attention(weights, settings, cache, output_scale)

    def feed_forward(
        self, norm: Norm, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        kind, experts = MlpKind.of(norm, experts, shared)
        if self._is_new(kind):
            self._compare(kind.name, kind.build, kind.clear_rows(_ROWS))
        return super().feed_forward(norm, experts, shared, output_scale)

    def _is_new(self, kind: Hashable) -> bool:
        is_new = kind not in self._seen
        self._seen.add(kind)
        return is_new

    def _check_matrix(self, coding: Coding) -> None:
        if not self._is_new(coding):
            return
        table = Samples().matrix(coding, _WIDTH, _WIDTH)
        tokens = torch.tensor([5, 0, 79, 5], dtype=torch.int32)
        with self._checking(f"the {coding.kind} embedding"):
            found = _to_torch(self._unchecked.embedding(table)(tokens, 3.0))
            require_close(
                found, self._reference.embedding(table)(tokens, 3.0), TOLERANCE, "a look-up"
            )

        def build(backend: Backend, samples: Samples) -> Block:
            project = backend.linear(table)
            return lambda hidden, spans: hidden + project(hidden)

        self._compare(f"the {coding.kind} product", build, Samples(seed=2).normal(_ROWS, _WIDTH))

    def _compare(
        self, name: str, build: Build, hidden: Tensor, tolerance: float = TOLERANCE
    ) -> None:
        with self._checking(name):
            block, whole = build(self._unchecked, Samples()), whole_spans(hidden)

            def run(rows: Tensor, spans: Sequence[Sequence[int]], when: str) -> Tensor:
                after = block(mx.array(rows), spans_of(self._unchecked, *spans))
                self._unchecked.wait()
                return _to_torch(after) - rows

            reference = build(self._reference, Samples())
            expected = reference(hidden.clone(), spans_of(self._reference, *whole)) - hidden
            prefill = run(hidden, whole, "a prefill")
            require_close(prefill, expected, tolerance, "a prefill")
            if rounds_equal_prefill(run, hidden, prefill, expected, tolerance):
                return
        if not self.not_bit_equal:
            log.warning(
                "MLX rounds differently here for few rows and for many. Every row is close to the "
                "reference's, but a seed's output may vary with speculation, batching and the "
                "cache on this machine, as it does in other engines."
            )
        if name not in self.not_bit_equal:
            self.not_bit_equal.append(name)

    @contextmanager
    def _checking(self, name: str) -> Iterator[None]:
        failed = f"the self-check failed on the {self.description}: {name}"
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except MismatchError as error:
            raise SelfCheckError(f"{failed} {error}") from None
        except (RuntimeError, ValueError) as error:  # MLX's, for a kernel that it lacks
            raise SelfCheckError(f"{failed} could not be run ({error})") from error


def _to_torch(rows: mx.array) -> Tensor:
    return torch.from_numpy(np.array(rows))
