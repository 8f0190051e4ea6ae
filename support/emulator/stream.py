"""The device's queue of work, as the host can observe it.

Work is done as soon as it is queued, but the host gains nothing from that: a download is poison
until it has been waited for, and an upload's source must stay as it is until then.
"""

import traceback
from collections import Counter, deque
from contextlib import contextmanager

import torch


class CudaMisuseError(AssertionError):
    """What real CUDA would have refused, or answered with garbage."""


def poison(storage):
    """NaN in every float format, and -1."""
    storage.fill_(0xFF)


class Stream:
    def __init__(self):
        # Where in the package the host has waited, and the kernels that have run, in order.
        self.waits, self.launches = [], []
        self.capturing = None
        self.queued = self._finished = 0
        self._on_finish = deque()

    @property
    def is_idle(self):
        """Whether the host has waited for all that it queued."""
        return self._finished == self.queued

    def has_finished(self, through):
        return self._finished >= through

    def enqueue(self, work, on_finish=None):
        if self.capturing:
            if on_finish:
                raise CudaMisuseError("a graph would copy from or to a temporary of the host")
            self.capturing.steps.append(work)
            return
        self.queued += 1
        work()
        if on_finish:
            self._on_finish.append((self.queued, on_finish))

    def synchronize(self, through=None):
        if self.capturing:
            raise CudaMisuseError("the host waits while a graph is being captured")
        frames = [each for each in traceback.extract_stack() if "/leadout/" in each.filename]
        self.waits.append(" < ".join(each.name for each in reversed(frames[-4:])))
        self._finished = max(self._finished, self.queued if through is None else through)
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            while self._on_finish and self._on_finish[0][0] <= self._finished:
                self._on_finish.popleft()[1]()

    @contextmanager
    def capture(self, graph, pool=None, stream=None, capture_error_mode="global"):
        self.synchronize()
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None


class Event:
    def __init__(self, lanes):
        self._lanes, self._stream, self._after, self.clock = lanes, lanes.queue, 0, Counter()

    def record(self, lane=None):
        self._after, self.clock = self._stream.queued, (lane or self._lanes.current).clock.copy()

    def query(self):
        return self._stream.has_finished(self._after)

    def synchronize(self):
        self._lanes.host_has_seen |= self.clock
        self._stream.synchronize(self._after)


class Graph:
    """What is allocated in a capture is the graph's. Others share its pool, so nothing lasts."""

    def __init__(self, stream):
        self._stream = stream
        self.steps, self.temporaries = [], []

    def replay(self):
        def run():
            with torch._C.DisableTorchFunction(), torch.inference_mode():
                for storage in self.temporaries:
                    poison(storage)
                for step in self.steps:
                    step()

        self._stream.enqueue(run)
