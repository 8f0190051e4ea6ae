"""CUDA's streams, and which work on one is sure to come before work on another.

All work runs in the order in which it is queued. A missing wait is found all the same, because
each allocation remembers who last wrote it and who has read it since.
"""

import threading
from collections import Counter
from contextlib import contextmanager

from support.emulator.stream import CudaMisuseError, Event


class Lane:
    """One stream. Its clock counts, for each stream, the work that its next work follows."""

    def __init__(self, lanes):
        self._lanes, self.clock = lanes, Counter()

    def record_event(self):
        event = Event(self._lanes)
        event.record(self)
        return event

    def wait_event(self, event):
        self.clock |= event.clock

    def wait_stream(self, other):
        self.clock |= other.clock

    def synchronize(self):
        self._lanes.host_has_seen |= self.clock
        self._lanes.queue.synchronize()


class Lanes:
    def __init__(self, queue):
        self.queue, self.default, self.host_has_seen = queue, Lane(self), Counter()
        self._thread = threading.local()

    @property
    def current(self):
        return getattr(self._thread, "lane", self.default)

    @contextmanager
    def using(self, lane):
        before, self._thread.lane = self.current, lane
        try:
            yield
        finally:
            self._thread.lane = before

    def access(self, name, read=(), written=()):
        """Of storages, by one piece of work on the current stream."""
        lane = self.current
        lane.clock |= self.host_has_seen
        lane.clock[lane] += 1
        now = Counter({lane: lane.clock[lane]})
        for storage in read:
            self._require_after(getattr(storage, "writer", {}), f"{name} reads", "writing")
            storage.readers = getattr(storage, "readers", Counter()) | now
        for storage in written:
            self._require_after(getattr(storage, "writer", {}), f"{name} writes", "writing")
            self._require_after(getattr(storage, "readers", {}), f"{name} writes", "reading")
            storage.writer, storage.readers = now, Counter()

    def _require_after(self, earlier, access, other):
        if any(self.current.clock[lane] < count for lane, count in earlier.items()):
            raise CudaMisuseError(f"{access} memory that another stream may still be {other}")
