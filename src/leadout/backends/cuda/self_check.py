"""The start-up self-check.

Before the first block of each kind is bound, a small one of that kind, with random weights, is
compared with the reference back end. It runs the binaries that the model will run, in every tile
shape and through the graphs, so it also compiles them before the first request.
"""

import logging
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from leadout.backends.checking.judging import (
    SHORT_ROWS,
    TOLERANCE,
    Build,
    MismatchError,
    require_close,
    require_same_picks,
    spans_of,
)
from leadout.backends.checking.kinds import AttentionKind, MlpKind, narrowest
from leadout.backends.checking.samples import Samples
from leadout.backends.coding import Coding, coding_of
from leadout.backends.cuda.attention import check_head_dim
from leadout.backends.cuda.backend import CudaBackend
from leadout.backends.cuda.device import Device
from leadout.backends.cuda.sizes import STEP
from leadout.backends.cuda.trials import Trials
from leadout.backends.interface import (
    AttentionSettings,
    AttentionWeights,
    Backend,
    Block,
    ContextWriter,
    Embedding,
    Experts,
    ExpertTiers,
    Linear,
    Mlp,
    Norm,
    Offload,
    RowNorm,
)
from leadout.backends.paging import PagedCache
from leadout.backends.reference import ops
from leadout.backends.reference.backend import ReferenceBackend
from leadout.errors import LeadoutError, OptionError, is_out_of_gpu_memory
from leadout.quant.matrices import BlockMatrix, FloatMatrix, Matrix

log = logging.getLogger(__name__)

_REMEDY = (
    "try another Triton release, --enforce-eager, --backend reference or --backend cpu, "
    "and please report it"
)


class CheckedBackend(CudaBackend):
    def __init__(self, device: Device, *, enforce_eager: bool = False) -> None:
        self.description = f"cuda back end, {device.card}"
        with self._checking("the first kernel"):
            super().__init__(device, enforce_eager=enforce_eager)
            unchecked = CudaBackend(device, enforce_eager=enforce_eager)
        self._reference = ReferenceBackend(torch.device("cpu"))
        self._trials = Trials(device, unchecked, self._reference)
        self._passed: set[Hashable] = set()
        # The blocks whose rounds were close to their prefill, but not equal to it.
        self.not_bit_equal: list[str] = []
        self._attention_kinds: dict[int, AttentionKind] = {}
        log.info(
            "Kernels are compiled, cached and checked as the model loads. They multiply in BF16, "
            "and round to it all weights but NVFP4's."
        )
        with self._checking("conversion"):
            self._check_conversions()
        with self._checking("sampling"):
            require_same_picks(self, self._reference, lambda logits: logits.to(self.device))

    def embedding(self, table: Matrix) -> Embedding:
        self._check_embedding(coding_of(table), table.shape[1])
        return super().embedding(table)

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        self._check_embedding(coding_of(table), table.shape[1])
        self._check_linear(coding_of(table))
        return super().tied(table)

    def norm(self, norm: Norm | None) -> RowNorm:
        if norm and self._is_new("norm", width := len(norm.weight)):
            sample, hidden = Samples().norm(width), Samples(seed=1).normal(8, width)
            rows = torch.tensor([6, 2], dtype=torch.int32)
            with self._checking("the norm"):
                normalize, expected = super().norm(sample), ops.normalize(hidden, sample)
                require_close(normalize(hidden.to(self.device)), expected, TOLERANCE, "all rows")
                found = normalize(hidden.to(self.device), rows.to(self.device))
                require_close(found, expected[rows], TOLERANCE, "chosen rows")
        return super().norm(norm)

    def linear(self, matrix: Matrix) -> Linear:
        self._check_linear(coding_of(matrix))
        return super().linear(matrix)

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> Block:
        check_head_dim(settings.head_dim)
        kind = AttentionKind.of(weights, settings, cache, self._trials.rows)
        if self._is_new(kind):
            hidden = Samples(seed=2).normal(kind.rows, kind.width)
            self._compare("attention", kind.build, hidden, kind.codings, kind.tolerance)
        block = super().attention(weights, settings, cache, output_scale)
        self._attention_kinds[id(block)] = kind
        return block

    def offload(self, offload: Offload, mlps: Iterable[Mlp]) -> ExpertTiers:
        with self._checking("reading experts from the host"):
            self._trials.compare_tiers(offload)
        return super().offload(offload, mlps)

    def feed_forward(
        self, norm: Norm, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        kind, experts = MlpKind.of(norm, experts, shared)
        if self._is_new(kind):
            self._compare(kind.name, kind.build, kind.clear_rows(self._trials.rows), kind.codings)
        return super().feed_forward(norm, experts, shared, output_scale)

    def context_writer(
        self, fuse: Matrix, norm: Norm, layers: Sequence[Block], *, through_input_norms: bool
    ) -> ContextWriter:
        """It is checked by what two layers then find in their caches."""
        kinds, coding = [self._attention_kinds[id(each)] for each in layers[:2]], coding_of(fuse)

        def attend(backend: Backend) -> Iterator[Tensor]:
            samples, width = Samples(input_scales=False), len(norm.weight)
            blocks = [kind.build(backend, samples) for kind in kinds]
            parts = samples.matrix(coding, width, narrowest(coding)), samples.norm(width), blocks
            write = backend.context_writer(*parts, through_input_norms=through_input_norms)
            for rows in (self._trials.rows - SHORT_ROWS, 24, 1):
                spans = spans_of(backend, [0, rows, 0, 1])
                write(samples.normal(rows, narrowest(coding)).to(backend.device), spans)
                hidden, spans = samples.normal(4, width), spans_of(backend, [0, 4, rows, 1])
                for block in blocks:
                    yield block(hidden.to(backend.device, copy=True), spans).cpu() - hidden

        with self._checking("the drafter's context"):
            tolerance = max(kind.tolerance for kind in kinds)
            pairs = zip(attend(self._trials.backend), attend(self._reference), strict=True)
            for found, expected in pairs:
                require_close(found, expected, tolerance, "the attention that reads it")
        return super().context_writer(fuse, norm, layers, through_input_norms=through_input_norms)

    def _is_new(self, *kind: Hashable) -> bool:
        new = kind not in self._passed
        self._passed.add(kind)
        return new

    @contextmanager
    def _checking(self, name: str) -> Iterator[None]:
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except MismatchError as error:
            raise OptionError(
                f"the self-check failed on the {self.description}: {name} {error}; {_REMEDY}"
            ) from None
        except Exception as error:
            if isinstance(error, LeadoutError) or is_out_of_gpu_memory(error):
                raise
            first, *others = str(error).strip().splitlines() or [""]
            raise OptionError(
                f"{name} could not be compiled or run on the {self.description} "
                f"({type(error).__name__}: {' '.join([first, *others[-1:]])}). "
                f"Triton needs a C compiler, Python's headers and a writable cache; else {_REMEDY}"
            ) from error

    def _compare(
        self,
        name: str,
        build: Build,
        hidden: Tensor,
        codings: Sequence[Coding],
        tolerance: float = TOLERANCE,
    ) -> None:
        with self._checking(name):
            w4a4 = any(each.w4a4 for each in codings)
            same_bits = self._trials.compare(build, hidden, tolerance, w4a4=w4a4)
        if not same_bits:
            self.not_bit_equal.append(name)
            log.warning(
                "On this GPU, %s rounds differently for few rows and for many. Every row is close "
                "to the reference's, but answers may vary with speculation and batching; please "
                "report it.",
                name,
            )

    def _check_embedding(self, coding: Coding, width: int) -> None:
        if self._is_new("embedding", coding):
            sample = Samples().matrix(coding, 80, width)
            tokens = torch.tensor([5, 0, 79, 5], dtype=torch.int32)
            with self._checking("the embedding"):
                found = super().embedding(sample)(tokens.to(self.device), 3.0)
                expected = self._reference.embedding(sample)(tokens, 3.0)
                require_close(found, expected, TOLERANCE, "a look-up")

    def _check_linear(self, coding: Coding) -> None:
        def build(backend: Backend, samples: Samples) -> Block:
            project = backend.linear(samples.matrix(coding, STEP, 4 * STEP))
            return lambda hidden, spans: hidden + project(hidden).repeat(1, 4)

        if self._is_new(coding):
            hidden = Samples(seed=2).normal(self._trials.rows, 4 * STEP)
            self._compare(f"the {coding.kind} product", build, hidden, [coding])

    def _check_conversions(self) -> None:
        matrix = FloatMatrix(Samples().normal(8, 4 * STEP).bfloat16())

        def converted(backend: Backend) -> list[BlockMatrix]:
            peak = backend.peak_magnitude(matrix)
            return [backend.to_int8(matrix), backend.to_nvfp4(matrix, 2688 / peak)]

        for found, expected in zip(converted(self), converted(self._reference), strict=True):
            if not torch.equal(
                found.copy_to(matrix.values.device).dequantize(), expected.dequantize()
            ):
                raise MismatchError(f"to {found.precision} gives other weights than the reference")
