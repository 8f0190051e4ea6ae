"""Running small random blocks on any back end, and comparing them with the reference back end."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from leadout.backends.checking.judging import (
    SHORT_ROWS,
    TOLERANCE,
    Build,
    MismatchError,
    Round,
    Run,
    last_rows_again,
    require_close,
    rounds_equal_prefill,
    spans_of,
)
from leadout.backends.checking.kinds import AttentionKind
from leadout.backends.checking.samples import Samples
from leadout.backends.coding import LONGEST_BLOCK, Coding
from leadout.backends.interface import (
    Activations,
    Backend,
    Block,
    Experts,
    Norm,
    Pick,
    Picked,
    Routing,
)
from leadout.backends.offload import Offload, Offloading
from leadout.backends.reference import ops
from leadout.backends.reference.backend import ReferenceBackend
from leadout.quant.matrices import BlockMatrix, FloatMatrix

_W4A4_TOLERANCE = 0.4


class Trials:
    """Each method raises `MismatchError`. A back end's subclass says what is particular to it."""

    # Up to so many rows are a round, and more are a prefill with kernels of its own.
    few_rows = 32
    int8_tolerance = TOLERANCE
    # What to try when a result is wrong, and when a kernel does not run at all.
    remedy = setup_remedy = ""

    def __init__(self, backend: Backend) -> None:
        """`backend` serves the trials alone."""
        self.backend, self.reference = backend, ReferenceBackend(torch.device("cpu"))

    @property
    def rows(self) -> int:
        """Enough for the largest tiles, and for the second lane of attention without a window."""
        return 9 * self.few_rows // 4 + SHORT_ROWS

    def upload(self, rows: Tensor) -> Activations:
        return rows.to(self.backend.device, copy=True)

    def download(self, rows: Activations) -> Tensor:
        return torch.as_tensor(rows).cpu().float()

    def witness(self, norm: Norm, rows: int) -> tuple[Block, Callable[[int], Activations]]:
        """A block that adds nothing, and a way to see the normed rows that it was given."""
        [block], seen = self.backend.taps([norm], rows, len(norm.weight))
        return block, seen

    def picks(self) -> None:
        logits = 3 * Samples().normal(2, 5000)
        edited = logits[1].topk(3).indices.int().numpy()
        edits = np.array([[-1, 1.5, 0.5]] * 3, np.float32)
        plain = [Pick(0), Pick(1, 1.0, 20, noise_key=2**63 + 5), Pick(0, 1.5, 0, 0.9, 0.001, 7)]
        allowed = np.full(150, 0x5555AAAA, np.int32)
        others = [
            Pick(1, 0.7, 5, 0.8, 0.0, 9, edited, edits, allowed),
            Pick(0, forced=11, logprobs=3),
            Pick(0, allowed=allowed[:2]),
        ]
        names = torch.arange(5000, dtype=torch.int32) * 2
        for picks, tokens in [([*plain, *others], None), (plain, names)]:
            own = None if tokens is None else tokens.to(self.backend.device)
            found = _numbers(
                self.backend.pick(self.upload(logits), picks, tokens=own, confidence=True)
            )
            expected = _numbers(self.reference.pick(logits, picks, tokens=tokens, confidence=True))
            if len(found) != len(expected) or not np.allclose(found, expected, rtol=0, atol=1e-3):
                raise MismatchError(f"gives {found}, and the reference {expected}")

    def conversions(self) -> None:
        matrix = FloatMatrix(Samples().normal(8, 4 * LONGEST_BLOCK).bfloat16())

        def converted(backend: Backend) -> list[BlockMatrix]:
            converter = backend.converter
            scale = 2688 / converter.peak_magnitude(matrix)
            return [converter.to_int8(matrix), converter.to_nvfp4(matrix, scale)]

        for found, expected in zip(converted(self.backend), converted(self.reference), strict=True):
            if not found.copy_to(self.reference.device).dequantize().equal(expected.dequantize()):
                raise MismatchError(f"to {found.precision} gives other weights than the reference")

    def embedding(self, coding: Coding, width: int) -> None:
        sample = Samples().matrix(coding, 80, width)
        tokens = torch.tensor([5, 0, 79, 5], dtype=torch.int32)
        found = self.backend.embedding(sample)(tokens.to(self.backend.device), 3.0)
        expected = self.reference.embedding(sample)(tokens, 3.0)
        require_close(self.download(found), expected, TOLERANCE, "a look-up")

    def norm(self, width: int) -> None:
        sample, hidden = Samples().norm(width), Samples(seed=1).normal(8, width)
        normalize, expected = self.backend.norm(sample), ops.normalize(hidden, sample)
        found = normalize(self.upload(hidden))
        require_close(self.download(found), expected, TOLERANCE, "all rows")
        rows = torch.tensor([6, 2], dtype=torch.int32)
        found = normalize(self.upload(hidden), rows.to(self.backend.device))
        require_close(self.download(found), expected[rows], TOLERANCE, "chosen rows")

    def convolution(self, side: int, taps: int, width: int) -> None:
        samples = Samples()
        base, kernels = samples.normal(2, taps, width), samples.normal(8, 2 * taps * 2)
        rows, others = samples.normal(8, width), samples.normal(2 * side, 8, width)

        def convolve(trials: Trials) -> Tensor:
            spans = spans_of(trials.backend, [0, 3, 9, 1], [3, 5, 0, 0])
            operands = trials.upload(rows), trials.upload(kernels), spans
            found = trials.backend.convolution(base, side)(*operands, *map(trials.upload, others))
            return trials.download(found)

        require_close(convolve(self), convolve(Trials(self.reference)), TOLERANCE, "two blocks")

    def block(
        self,
        build: Build,
        hidden: Tensor,
        tolerance: float,
        rounds: Callable[[int], list[Round]] = last_rows_again,
        *,
        w4a4: bool,
    ) -> bool:
        """Whether its rounds had the very bits of its prefill, of two sequences."""
        long = len(hidden) - SHORT_ROWS
        whole = [[0, long, 0, 1], [long, SHORT_ROWS, 0, 0]]

        def expect(samples: Samples) -> Tensor:
            block = build(self.reference, samples)
            after: Tensor = block(hidden.clone(), spans_of(self.reference, *whole))
            return after - hidden

        run, expected = self._in_a_stream(build, *hidden.shape), expect(Samples())
        prefill = run(hidden, whole, "a prefill")
        require_close(prefill, expected, _W4A4_TOLERANCE if w4a4 else tolerance, "a prefill")
        if w4a4:
            # Rounds keep 16 bits, so they are held to that, and first write the cache anew.
            expected = expect(Samples(input_scales=False))
            for first_row, count, _, slot in whole:
                for start in range(0, count, self.few_rows):
                    piece = hidden[first_row : first_row + count][start : start + self.few_rows]
                    run(piece, [[0, len(piece), start, slot]], "a short prefill")
        return rounds_equal_prefill(run, rounds(long), hidden, prefill, expected, tolerance) or w4a4

    def context(self, kind: AttentionKind, tolerance: float) -> None:
        """It is checked by what the layer then finds in its cache."""

        def attend(trials: Trials) -> Iterator[Tensor]:
            backend, samples = trials.backend, Samples(input_scales=False)
            block = kind.build(backend, samples)
            for rows, normalize in ((self.rows - SHORT_ROWS, True), (24, False), (1, True)):
                context = trials.upload(samples.normal(rows, kind.width))
                block.write_context(
                    context, spans_of(backend, [0, rows, 0, 1]), normalize=normalize
                )
                hidden, spans = samples.normal(4, kind.width), spans_of(backend, [0, 4, rows, 1])
                yield trials.download(block(trials.upload(hidden), spans)) - hidden

        for found, expected in zip(attend(self), attend(Trials(self.reference)), strict=True):
            require_close(found, expected, tolerance, "the attention that reads it")

    def tiers(self, tiered: Backend) -> None:
        """On a new back end, experts must give the same bits before and after they move."""
        samples, coding, width = Samples(), Coding("8bit", 32, torch.float16), LONGEST_BLOCK
        routing = Routing(top_k=2, score="softmax", normalize=True)
        mlps = [samples.mlp((coding,) * 3, width, width) for _ in range(4)]
        norm, router = samples.norm(width), samples.matrix(Coding("bf16"), len(mlps), width)
        assert isinstance(tiered, Offloading)
        tiers = tiered.offload(Offload(experts=len(mlps), total_bytes=2, fast_bytes=1), ())
        experts = Experts(routing, router, None, mlps)
        blocks = [each.feed_forward(norm, experts, None, 1.0) for each in (self.backend, tiered)]
        hidden = samples.normal(self.few_rows + 1, width)
        for when in ("at first", "after a move"):
            for rows in (hidden[:8], hidden):
                resident, moved = (self.download(each(self.upload(rows), rows)) for each in blocks)
                if not torch.equal(resident, moved):
                    raise MismatchError(f"gives other results {when}")
            tiers.swap(np.flatnonzero(~tiers.fast), np.flatnonzero(tiers.fast))
        tiered.wait()

    def _in_a_stream(self, build: Build, most_rows: int, width: int) -> Run:
        """The block as in a model, before a tap and another block. Gives what it adds to rows."""
        samples, backend = Samples(seed=1), self.backend
        tap_norm, next_norm = samples.norm(width), samples.norm(width)
        [tap], tapped = backend.taps([tap_norm], most_rows, width)
        witness, seen = self.witness(next_norm, most_rows)
        chain = backend.chain([build(backend, Samples()), tap, witness])

        def run(rows: Tensor, spans: Sequence[Sequence[int]], when: str) -> Tensor:
            after = self.download(chain(self.upload(rows), spans_of(backend, *spans)))
            if after.isfinite().all():  # or else the caller has a clearer message
                for kept, norm in [(tapped, tap_norm), (seen, next_norm)]:
                    found = self.download(kept(len(rows)))
                    require_close(found, ops.normalize(after, norm), TOLERANCE, when)
            return after - rows

        return run


def _numbers(results: Sequence[Picked]) -> list[float]:
    numbers: list[float] = []
    for token, confidence, logprobs in results:
        numbers += token, confidence
        if logprobs:
            numbers += logprobs.chosen, *itertools.chain(*logprobs.top)
    return numbers
