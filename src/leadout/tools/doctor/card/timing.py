"""Timing passes beside their floors: what the card's measured bandwidth and matrix rate allow."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import torch

from leadout.backends.interface import Backend
from leadout.backends.paging import token_bytes
from leadout.checkpoints.stored import StoredMatrix
from leadout.models.layout import LayerLayout
from leadout.tools.doctor.card.random_laguna import RandomLaguna


class Ceilings(NamedTuple):
    bytes_per_second: float
    operations_per_second: float  # in BF16

    def floor_seconds(self, read_bytes: float, operations: float = 0) -> float:
        return max(read_bytes / self.bytes_per_second, operations / self.operations_per_second)


class Timing(NamedTuple):
    step: str
    seconds: float
    floor_seconds: float


@dataclass(frozen=True)
class Stopwatch:
    """By the wall clock, so the host's part counts too, wherever it keeps the card waiting."""

    backend: Backend
    samples: int = 7
    # Calls that are queued before each wait.
    burst: int = 1

    def __call__(self, work: Callable[[], object]) -> tuple[float, float]:
        """The median seconds of a call, after one to warm up, and the experts that a call reads."""
        work()
        self.backend.wait()
        experts, seconds = self.backend.experts_read, []
        for _ in range(self.samples):
            started = time.perf_counter()
            for _ in range(self.burst):
                work()
            self.backend.wait()
            seconds.append((time.perf_counter() - started) / self.burst)
        return median(seconds), (self.backend.experts_read - experts) / (self.samples * self.burst)


def measure_ceilings(backend: Backend, side: int = 8192) -> Ceilings:
    """The bandwidth is the better of a copy's, counting both directions, and a sum's."""
    watch = Stopwatch(backend, burst=4)
    source = torch.randn(8 * side, side, dtype=torch.bfloat16, device=backend.device)
    target, left, right = torch.empty_like(source), source[:side], source[side : 2 * side]
    copying, _ = watch(lambda: target.copy_(source))
    summing, _ = watch(source.view(torch.float32).sum)
    multiplying, _ = watch(lambda: torch.mm(left, right.T, out=target[:side]))
    return Ceilings(source.nbytes / min(copying / 2, summing), 2 * side**3 / multiplying)


@dataclass(frozen=True)
class Timer:
    """Every pass has new tokens. A floor counts the experts that were in fact read."""

    model: RandomLaguna
    ceilings: Ceilings
    watch: Stopwatch

    def round(self, rows: int, position: int, *, logits: bool) -> Timing:
        layout, draw = self.model.layout, self._tokens()
        seconds, experts = self.watch(lambda: self.model.round(position, draw(rows), rows * logits))
        read = self._weight_bytes(experts) + layout.head.nbytes * logits
        read += self._cache_bytes(layout.layers, position)
        return Timing(f"{rows} row(s) at {position:,}", seconds, self.ceilings.floor_seconds(read))

    def prefill(self, rows: int) -> Timing:
        """The floor counts the target's layers alone, and only the scores that are not masked."""
        draw, operations = self._tokens(), 0
        seconds, experts = self.watch(lambda: self.model.round(0, draw(rows), 0))
        for layer in self.model.layout.layers:
            routed = layer.experts.mlps[: layer.experts.routing.top_k] if layer.experts else ()
            used = [*_dense(layer), *(matrix for mlp in routed for matrix in mlp)]
            operations += sum(2 * rows * each.shape[0] * each.shape[1] for each in used)
            seen = sum(min(row + 1, layer.attention.settings.window or rows) for row in range(rows))
            operations += 4 * layer.attention.query.shape[0] * seen
        floor = self.ceilings.floor_seconds(self._weight_bytes(experts), operations)
        return Timing(f"prefill of {rows:,}", seconds, floor)

    def draft(self, position: int) -> Timing:
        layout = self.model.draft_layout
        assert layout
        seconds, _ = self.watch(lambda: self.model.draft(position))
        read = _dense_bytes(layout.layers) + self.model.layout.head.nbytes
        read += self._cache_bytes(layout.layers, position)
        return Timing("draft step", seconds, self.ceilings.floor_seconds(read))

    def _tokens(self) -> Callable[[int], list[int]]:
        generator, vocabulary = random.Random(0), range(self.model.shape.vocabulary)
        return lambda count: generator.choices(vocabulary, k=count)

    def _weight_bytes(self, experts_read: float) -> float:
        """With the drafter's context, which every round writes."""
        layers, drafter = self.model.layout.layers, self.model.draft_layout
        expert = next((list(layer.experts.mlps[0]) for layer in layers if layer.experts), [])
        read = _dense_bytes(layers) + experts_read * sum(matrix.nbytes for matrix in expert)
        if drafter:
            attentions = [layer.attention for layer in drafter.layers]
            read += drafter.fuse.nbytes + sum(a.key.nbytes + a.value.nbytes for a in attentions)
        return read

    def _cache_bytes(self, layers: Iterable[LayerLayout], position: int) -> int:
        attentions = [layer.attention for layer in layers]
        seen = sum(
            a.key.shape[0] * min(a.settings.window or position, position) for a in attentions
        )
        shape = self.model.shape
        return seen // shape.head_dim * token_bytes(shape.cache_dtype, shape.head_dim)


def _dense(layer: LayerLayout) -> Iterator[StoredMatrix]:
    """The matrices that every row meets."""
    yield from (*layer.mixer.projections, *layer.mixer.gates)
    yield from [layer.experts.router] if layer.experts else ()
    yield from layer.shared or ()


def _dense_bytes(layers: Sequence[LayerLayout]) -> int:
    return sum(matrix.nbytes for layer in layers for matrix in _dense(layer))
