"""The start-up self-check of any back end.

Before the first block of each kind is bound, a small one of that kind, with random weights, is
compared with the reference back end. It runs the binaries that the model will run, in every tile
shape and through the graphs, so it also compiles them before the first request.
"""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from leadout.backends.checking.judging import (
    FP8_TOLERANCE,
    TOLERANCE,
    Build,
    MismatchError,
    Round,
    last_rows_again,
    resumed_with_drafts,
)
from leadout.backends.checking.kinds import AttentionKind, DeltaKind, MlpKind, ProductKind
from leadout.backends.checking.samples import Samples
from leadout.backends.checking.trials import Trials
from leadout.backends.coding import Coding, coding_of
from leadout.backends.interface import (
    AttentionBlock,
    AttentionSettings,
    AttentionWeights,
    Backend,
    Block,
    Convolution,
    DeltaSettings,
    DeltaWeights,
    Embedding,
    Experts,
    Linear,
    Mlp,
    Norm,
    RowNorm,
)
from leadout.backends.offload import ExpertTiers, Offload, Offloading
from leadout.backends.paging import PagedCache
from leadout.errors import LeadoutError, SelfCheckError, is_out_of_gpu_memory
from leadout.quant.matrices import Matrix

log = logging.getLogger(__name__)


class CheckedBackend:
    """A `Backend` whose binding raises `SelfCheckError` for a kind of block that is wrong."""

    def __init__(self, name: str, create: Callable[[], Backend], trials: type[Trials]) -> None:
        self._name, self._create, self._remedies = name, create, trials
        self._passed: set[Hashable] = set()
        # The blocks whose rounds were close to their prefill, but not equal to it.
        self.not_bit_equal: list[str] = []
        with self._checking("the first kernel"):
            self._backend, self._trials = create(), trials(create())
        self._check("conversion", self._trials.conversions)
        self._check("sampling", self._trials.picks)

    def __getattr__(self, name: str) -> Any:
        """All that binds no weights is the back end's own."""
        return getattr(self._backend, name)

    def embedding(self, table: Matrix) -> Embedding:
        self._check("the embedding", self._trials.embedding, coding_of(table), table.shape[1])
        return self._backend.embedding(table)

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        self._check("the embedding", self._trials.embedding, coding_of(table), table.shape[1])
        self._check_product(ProductKind(coding_of(table), narrows=False))
        return self._backend.tied(table)

    def norm(self, norm: Norm | None) -> RowNorm:
        if norm:
            self._check("the norm", self._trials.norm, len(norm.weight))
        return self._backend.norm(norm)

    def linear(self, matrix: Matrix) -> Linear:
        outputs, inputs = matrix.shape
        self._check_product(ProductKind(coding_of(matrix), narrows=outputs < inputs))
        return self._backend.linear(matrix)

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> AttentionBlock:
        kind = AttentionKind.of(weights, settings, cache, self._trials.rows)
        tolerances = {torch.float8_e4m3fn: FP8_TOLERANCE, torch.int8: self._trials.int8_tolerance}
        tolerance = tolerances.get(cache.dtype, TOLERANCE)
        if self._is_new(kind):
            hidden = Samples(seed=2).normal(kind.rows, kind.width)
            self._compare("attention", kind.build, hidden, kind.codings, tolerance)
        if settings.has_context:
            self._check("the drafter's context", self._trials.context, kind, tolerance)
        return self._backend.attention(weights, settings, cache, output_scale)

    def delta_net(
        self, weights: DeltaWeights, settings: DeltaSettings, cache: PagedCache, output_scale: float
    ) -> Block:
        kind = DeltaKind.of(weights, settings, self._trials.rows)
        if self._is_new(kind):
            hidden = Samples(seed=2).normal(kind.rows, kind.width)
            self._compare(
                "the delta net", kind.build, hidden, kind.codings, rounds=resumed_with_drafts
            )
        return self._backend.delta_net(weights, settings, cache, output_scale)

    def feed_forward(
        self, norm: Norm | None, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        kind, experts = MlpKind.of(norm, experts, shared)
        if self._is_new(kind):
            self._compare(kind.name, kind.build, kind.clear_rows(self._trials.rows), kind.codings)
        return self._backend.feed_forward(norm, experts, shared, output_scale)

    def convolution(self, base: Tensor, side: int) -> Convolution:
        self._check("the drafter's convolution", self._trials.convolution, side, *base.shape[1:])
        return self._backend.convolution(base, side)

    def offload(self, offload: Offload, mlps: Iterable[Mlp]) -> ExpertTiers:
        with self._checking("reading experts from the host"):
            self._trials.tiers(self._create())
        return cast(Offloading, self._backend).offload(offload, mlps)

    def _is_new(self, *kind: Hashable) -> bool:
        is_new = kind not in self._passed
        self._passed.add(kind)
        return is_new

    def _check(self, name: str, trial: Callable[..., None], *kind: Hashable) -> None:
        if self._is_new(name, *kind):
            with self._checking(name):
                trial(*kind)

    def _check_product(self, kind: ProductKind) -> None:
        if self._is_new(kind):
            hidden = Samples(seed=2).normal(self._trials.rows, kind.width)
            self._compare(f"the {kind.coding.kind} product", kind.build, hidden, [kind.coding])

    def _compare(
        self,
        name: str,
        build: Build,
        hidden: Tensor,
        codings: Sequence[Coding],
        tolerance: float = TOLERANCE,
        rounds: Callable[[int], list[Round]] = last_rows_again,
    ) -> None:
        w4a4 = any(coding.w4a4 for coding in codings)
        with self._checking(name):
            if self._trials.block(build, hidden, tolerance, rounds, w4a4=w4a4):
                return
        if not self.not_bit_equal:
            log.warning(
                "On the %s, %s rounds differently for few rows and for many. Every row is close to "
                "the reference's, but a seed's output may vary with speculation, batching and the "
                "cache, as it does in other engines. `leadout doctor --gpu` writes a report of it.",
                *(self._name, name),
            )
        if name not in self.not_bit_equal:
            self.not_bit_equal.append(name)

    @contextmanager
    def _checking(self, name: str) -> Iterator[None]:
        failed = f"the self-check failed on the {self._name}: {name}"
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except MismatchError as error:
            raise SelfCheckError(f"{failed} {error}{self._remedies.remedy}") from None
        except Exception as error:
            if isinstance(error, LeadoutError) or is_out_of_gpu_memory(error):
                raise
            first, *others = str(error).strip().splitlines() or [""]
            raise SelfCheckError(
                f"{failed} could not be compiled or run ({type(error).__name__}: "
                f"{' '.join([first, *others[-1:]])}){self._remedies.setup_remedy}"
            ) from error
