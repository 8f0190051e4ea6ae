"""The work that a round has queued. MLX computes nothing until `evaluate`."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np


class Graph:
    """MLX ties a lazy array to its thread, so all must be evaluated before another takes over."""

    def __init__(self) -> None:
        self.experts_read = 0
        self._outputs: list[mx.array] = []
        self._routings: list[mx.array] = []
        self._read: set[object] = set()

    def include(self, *outputs: mx.array) -> None:
        self._outputs += outputs

    def reader(self, output: mx.array) -> Callable[[], np.ndarray]:
        """Includes it, and returns a function that waits for it."""
        self.include(output)

        def read() -> np.ndarray:
            self.evaluate()
            return np.array(output)

        return read

    def count_experts(self, chosen: mx.array) -> None:
        self._routings.append(chosen)

    def note_read(self, cache: object) -> None:
        self._read.add(cache)

    def prepare_write(self, cache: object) -> None:
        """MLX writes in place only if nothing holds the array. It would else copy all of it."""
        if cache in self._read:
            self.evaluate()

    def evaluate(self) -> None:
        outputs, routings = self._outputs, self._routings
        self._outputs, self._routings, self._read = [], [], set()
        if outputs or routings:
            mx.eval(outputs, routings)
            mx.synchronize()  # kernels let go of their inputs only after the results are ready
            for chosen in routings:
                self.experts_read += int(np.count_nonzero(np.bincount(np.asarray(chosen).ravel())))
