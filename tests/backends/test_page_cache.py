"""Freeing memory for a GPU that shares it with the page cache."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from leadout.backends import page_cache
from leadout.backends.device_memory import DeviceMemory

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="GPUs need Linux")

GIB = 2**30


class Kernel:
    """A host of 128 GiB. A program's memory comes from what is free, and then from the cache."""

    def __init__(self, monkeypatch, *, free, download, others):
        self.free, self.download, self.others = free * GIB, download * GIB, others * GIB
        self.written, self.most_held, self.held = False, 0, 0
        monkeypatch.setattr(page_cache.psutil, "virtual_memory", lambda: self)
        monkeypatch.setattr(page_cache, "device_memory", lambda device: self._memory())
        monkeypatch.setattr(page_cache, "np", SimpleNamespace(empty=self._take, uint8=np.uint8))
        monkeypatch.setattr(os, "fdatasync", lambda file: setattr(self, "written", True))
        monkeypatch.setattr(os, "posix_fadvise", self._drop)

    def _memory(self):
        return DeviceMemory(128 * GIB, self.free + self.download + self.others)

    def _drop(self, *arguments):
        if self.written:
            self.free, self.download = self.free + self.download, 0

    def _take(self, size, dtype):
        kernel, reclaimed = self, max(size - self.free, 0)
        self.others, self.free = self.others - reclaimed, self.free + reclaimed - size
        self.held += size
        self.most_held = max(self.most_held, self.held)

        class Block(dict):
            def __setitem__(self, pages, value):
                """They are touched."""

            def __del__(self):
                kernel.free, kernel.held = kernel.free + size, kernel.held - size

        return Block()


@pytest.mark.parametrize(
    ("free", "download", "others", "free_after", "most_held"),
    [
        (100, 10, 10, 100, 0),  # nothing is dropped without need
        (20, 70, 30, 90, 0),  # a fresh download
        (2, 0, 118, 80, 80),  # another model's files
        (2, 0, 48, 46, 46),  # another program has grown since the plan: no swapping
    ],
)
def test_the_cache_gives_way(monkeypatch, tmp_path, free, download, others, free_after, most_held):
    (weights := tmp_path / "model.safetensors").touch()
    kernel = Kernel(monkeypatch, free=free, download=download, others=others)
    page_cache.make_room(80 * GIB, [tmp_path / "gone", weights])
    assert (kernel.free, kernel.most_held) == (free_after * GIB, most_held * GIB)


def test_what_eviction_spares_is_swept_once_a_gibibyte(monkeypatch, tmp_path):
    (weights := tmp_path / "model.safetensors").touch()
    kernel, sweep = Kernel(monkeypatch, free=1, download=2, others=0), page_cache.Sweeper([weights])
    sweep(GIB - 1)
    assert kernel.download
    sweep(1)
    assert not kernel.download


def test_files_stay_cached_only_where_the_host_has_room_for_them(monkeypatch):
    host = DeviceMemory(128 * GIB, 120 * GIB)
    monkeypatch.setattr(page_cache, "device_memory", lambda device: host)
    card = DeviceMemory(24 * GIB, 24 * GIB, "gpu")
    assert not page_cache.crowds_out(card, 20 * GIB, 20 * GIB)
    assert page_cache.crowds_out(card, 70 * GIB, 20 * GIB)
    assert page_cache.crowds_out(host, 40 * GIB, 30 * GIB)
