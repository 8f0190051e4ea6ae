"""The start-up self-check.

Before the first block of each kind is bound, a small one of that kind, with random weights, is
compared with the reference back end. It runs the binaries that the model will run, in every tile
shape and through the graphs, so it also compiles them before the first request.
"""

import itertools
import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from leadout.backends.cuda.attention import check_head_dim
from leadout.backends.cuda.backend import CudaBackend
from leadout.backends.cuda.device import Device
from leadout.backends.cuda.samples import Samples
from leadout.backends.cuda.weights import STEP, Coding, coding_of
from leadout.backends.interface import (
    PAGE_TOKENS,
    AttentionSettings,
    AttentionWeights,
    Backend,
    Block,
    Experts,
    Linear,
    Mlp,
    Norm,
    PagedCache,
    Pick,
)
from leadout.backends.reference.backend import ReferenceBackend
from leadout.checkpoints.formats import BlockMatrix, FloatMatrix, Matrix
from leadout.errors import LeadoutError, OptionError

log = logging.getLogger(__name__)

# After a prefill, its last rows are taken again in rounds of these sizes.
_ROUNDS = (1, 16, 24)
# Relative errors. Rounding gives under a third of these, and a wrong kernel about 1.
_TOLERANCE, _FP8_TOLERANCE, _W4A4_TOLERANCE = 0.03, 0.08, 0.4
_REMEDY = (
    "try another Triton release, --enforce-eager, --backend reference or --backend cpu, "
    "and please report it"
)


class _MismatchError(Exception):
    pass


class CheckedBackend(CudaBackend):
    def __init__(self, device: Device, *, enforce_eager: bool = False) -> None:
        self.description = f"cuda back end, {device.card}"
        with self._checking("the first kernel"):
            super().__init__(device, enforce_eager=enforce_eager)
            self._unchecked = CudaBackend(device, enforce_eager=enforce_eager)
        self._reference = ReferenceBackend(torch.device("cpu"))
        # On a GPU, enough for the largest tiles and for attention's second lane.
        self._rows = 9 * device.card.few_rows // 4
        self._passed: set[Hashable] = set()
        log.info(
            "Kernels are compiled, cached and checked as the model loads. They multiply in BF16, "
            "and round to it all weights but NVFP4's."
        )
        with self._checking("conversion"):
            self._check_conversions()
        with self._checking("sampling"):
            self._check_picks()

    def linear(self, matrix: Matrix) -> Linear:
        coding = coding_of(matrix)
        if self._is_new(coding):
            sample = Samples().matrix(coding, STEP, 4 * STEP)

            def build(backend: Backend) -> Block:
                project = backend.linear(sample)
                return lambda hidden, spans: hidden + project(hidden).repeat(1, 4)

            self._compare(f"the {coding.kind} product", build, 4 * STEP, [coding])
        return super().linear(matrix)

    def attention(
        self,
        weights: AttentionWeights,
        settings: AttentionSettings,
        cache: PagedCache,
        output_scale: float,
    ) -> Block:
        check_head_dim(settings.head_dim)
        kv_heads, width = weights.key.shape[0] // settings.head_dim, weights.key.shape[1]
        matrices = weights.query, weights.key, weights.value, weights.gate
        kept = min(kv_heads, 2)
        inputs = [(coding_of(each), each.shape[0] // kv_heads * kept) for each in matrices if each]
        output = coding_of(weights.output)
        if self._is_new(*inputs, output, settings, cache.dtype):
            samples, inner = Samples(), inputs[0][1]
            query, key, value, *gate = (samples.matrix(*each, width) for each in inputs)
            sample = AttentionWeights(
                input_norm=samples.norm(width),
                query=query,
                key=key,
                value=value,
                output=samples.matrix(output, width, inner),
                query_norm=samples.norm(settings.head_dim) if weights.query_norm else None,
                key_norm=samples.norm(settings.head_dim) if weights.key_norm else None,
                gate=gate[0] if gate else None,
            )
            mild = replace(settings, score_scale=settings.head_dim**-0.5 / 2)
            fp8, pages = cache.dtype != torch.bfloat16, -(-self._rows // PAGE_TOKENS)

            def build(backend: Backend) -> Block:
                table = torch.arange(pages, dtype=torch.int32).flip(0)[None].to(backend.device)
                own = PagedCache(page_table=table, pages=pages, dtype=cache.dtype)
                own = replace(own, key_scale=0.125, value_scale=0.0625) if fp8 else own
                return backend.attention(sample, mild, own, 0.5)

            codings = [output, *(coding for coding, _ in inputs)]
            self._compare("attention", build, width, codings, _FP8_TOLERANCE if fp8 else _TOLERANCE)
        return super().attention(weights, settings, cache, output_scale)

    def feed_forward(
        self, norm: Norm, experts: Experts | None, shared: Mlp | None, output_scale: float
    ) -> Block:
        dense, routed, width = _codings(shared) if shared else (), None, len(norm.weight)
        if experts:
            mlps = iter(experts.mlps)
            first = next(mlps)
            experts = replace(experts, mlps=itertools.chain([first], mlps))
            routed = experts.routing, coding_of(experts.router), _codings(first)
        if self._is_new(dense, routed):
            samples, codings, mixture = Samples(), list(dense), None
            own_norm, mlp = samples.norm(width), samples.mlp(dense, width, STEP) if dense else None
            if routed:
                routing, router, each = routed
                count = routing.top_k + 1
                mixture = Experts(
                    routing,
                    samples.matrix(router, count, width),
                    samples.normal(count) / 10,
                    [samples.mlp(each, width, STEP) for _ in range(count)],
                )
                codings += each
            self._compare(
                f"the {'/'.join(dict.fromkeys(coding.kind for coding in codings))} MLP",
                lambda backend: backend.feed_forward(own_norm, mixture, mlp, 0.5),
                width,
                codings,
            )
        return super().feed_forward(norm, experts, shared, output_scale)

    def _is_new(self, *kind: Hashable) -> bool:
        new = kind not in self._passed
        self._passed.add(kind)
        return new

    @contextmanager
    def _checking(self, name: str) -> Iterator[None]:
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except LeadoutError:
            raise
        except _MismatchError as error:
            raise OptionError(
                f"the self-check failed on the {self.description}: {name} {error}; {_REMEDY}"
            ) from None
        except Exception as error:
            first, *others = str(error).strip().splitlines() or [""]
            raise OptionError(
                f"{name} could not be compiled or run on the {self.description} "
                f"({type(error).__name__}: {' '.join([first, *others[-1:]])}). "
                f"Triton needs a C compiler, Python's headers and a writable cache; else {_REMEDY}"
            ) from error

    def _compare(
        self,
        name: str,
        build: Callable[[Backend], Block],
        width: int,
        codings: list[Coding],
        tolerance: float = _TOLERANCE,
    ) -> None:
        total, w4a4 = self._rows, any(each.w4a4 for each in codings)
        hidden = Samples().normal(total, width).flip(0)

        def added(block: Block, rows: int, place: torch.device) -> Tensor:
            spans = torch.tensor([[0, rows, total - rows, 0]], dtype=torch.int32, device=place)
            return block(hidden[-rows:].to(place, copy=True), spans).cpu() - hidden[-rows:]

        with self._checking(name):
            expected = added(build(self._reference), total, self._reference.device)
            block = self._unchecked.chain([build(self._unchecked)])
            prefill = added(block, total, self.device)
            rounds = torch.cat([added(block, rows, self.device) for rows in _ROUNDS])
            again = torch.cat([torch.arange(total - rows, total) for rows in _ROUNDS])
            _require_close(prefill, expected, _W4A4_TOLERANCE if w4a4 else tolerance, "prefill")
            _require_close(
                rounds, expected[again], _W4A4_TOLERANCE if w4a4 else tolerance, "rounds"
            )
        if not w4a4 and not torch.equal(rounds, prefill[again]):
            log.warning(
                "On this GPU, %s rounds differently for few rows and for many. Answers are sound, "
                "but may vary with speculation and batching; please report it.",
                name,
            )

    def _check_conversions(self) -> None:
        matrix = FloatMatrix(Samples().normal(8, 4 * STEP).bfloat16())

        def converted(backend: Backend) -> list[BlockMatrix]:
            peak = backend.peak_magnitude(matrix)
            return [backend.to_int8(matrix), backend.to_nvfp4(matrix, 2688 / peak)]

        for found, expected in zip(converted(self), converted(self._reference), strict=True):
            if not torch.equal(
                found.copy_to(matrix.values.device).dequantize(), expected.dequantize()
            ):
                raise _MismatchError(f"to {found.precision} gives other weights than the reference")

    def _check_picks(self) -> None:
        logits = 3 * Samples().normal(2, 5000)
        edited = logits[1].topk(3).indices.int().numpy()
        edits = np.array([[-1, 1.5, 0.5]] * 3, np.float32)
        plain = [Pick(0), Pick(1, 1.0, 20, noise_key=2**63 + 5), Pick(0, 1.5, 0, 0.9, 0.001, 7)]
        allowed = np.full(150, 0x5555AAAA, np.int32)
        names = torch.arange(5000, dtype=torch.int32) * 2
        for picks, tokens in [
            ([*plain, Pick(1, 0.7, 5, 0.8, 0.0, 9, edited, edits, allowed)], None),
            (plain, names),
        ]:
            expected = self._reference.pick(logits, picks, tokens=tokens, confidence=True)
            own = None if tokens is None else tokens.to(self.device)
            found = self.pick(logits.to(self.device), picks, tokens=own, confidence=True)
            found, expected = ([each[:2] for each in side] for side in (found, expected))
            if not np.allclose(found, expected, rtol=0, atol=1e-3):
                raise _MismatchError(f"gives {found}, and the reference {expected}")


def _codings(mlp: Mlp) -> tuple[Coding, ...]:
    return coding_of(mlp.gate), coding_of(mlp.up), coding_of(mlp.down)


def _require_close(found: Tensor, expected: Tensor, tolerance: float, when: str) -> None:
    """Rounding may give a few rows another expert, which is not a fault."""
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    if not errors.isfinite().all() or (errors > tolerance).sum() > len(errors) // 8:
        raise _MismatchError(f"differs from the reference by up to {errors.max():.0%} in {when}")
