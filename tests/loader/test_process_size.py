"""The program's own share of a plan. tests/benchmarks compares it with a real server."""

import sys

import numpy as np
import pytest
import torch

from leadout.backends.device_memory import DeviceMemory
from leadout.config.engine import EngineOptions
from leadout.loader import overheads, pytorch_size
from leadout.loader.estimate import estimate
from leadout.loader.machine import measure
from leadout.loader.pytorch_size import PytorchSize
from leadout.loader.resolve import resolve
from support.plans import device

MIB, GIB = 2**20, 2**30
# As in a new process.
size_at_start = pytorch_size.installed_size.__wrapped__


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "leadout-pytorch"


@pytest.fixture
def readings(monkeypatch):
    """What the next measurements give, in MiB."""
    sizes = []
    monkeypatch.setattr(pytorch_size, "_measure", lambda: b"%d 99" % (sizes.pop(0) * MIB))
    return sizes


def test_the_size_is_of_pytorch_and_not_of_what_else_this_process_holds(
    tmp_path, monkeypatch, cache
):
    """A stand-in for PyTorch holds 100 MiB, and prints."""
    (tmp_path / "torch.py").write_text("held = b'x' * (100 << 20)\nprint('hello', end='')")
    monkeypatch.syspath_prepend(tmp_path)
    own = np.ones(200 * MIB, np.uint8)
    size = size_at_start()
    assert 100 * MIB < size.private_bytes <= size.resident_bytes <= 144 * MIB < own.nbytes
    assert len(list(cache.iterdir())) == 1


def test_each_build_is_measured_once_and_a_damaged_figure_again(readings, cache, monkeypatch):
    readings += 255, 257, 500
    assert [size_at_start().resident_bytes for _ in range(2)] == [256 * MIB] * 2
    next(cache.iterdir()).write_text("26738")
    assert [size_at_start().resident_bytes for _ in range(2)] == [272 * MIB] * 2
    monkeypatch.setattr(torch, "__version__", "9.0")
    assert size_at_start().resident_bytes == 512 * MIB


def test_without_a_cache_noise_is_rounded_away(readings, cache):
    cache.touch()
    readings += 217, 219
    assert size_at_start() == size_at_start() and not readings


def test_a_python_that_cannot_be_started_gets_a_usual_size(monkeypatch, cache):
    monkeypatch.setattr(sys, "executable", "")
    assert size_at_start() in (pytorch_size.CPU_BUILD, pytorch_size.CUDA_BUILD)
    assert not cache.exists()


@pytest.mark.parametrize(
    ("platform", "cuda", "measured"),
    [
        ("linux", None, {"host"}),
        ("linux", "13.0", {"host", "gpu", "unified"}),
        ("darwin", None, {"host", "metal"}),
    ],
)
def test_another_kind_of_machine_is_not_planned_with_this_build(
    monkeypatch, platform, cuda, measured
):
    monkeypatch.setattr(pytorch_size, "installed_size", lambda: PytorchSize(5 * GIB, GIB))
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for kind in ("host", "gpu", "unified", "metal"):
        size = overheads.process_bytes(device(DeviceMemory(GIB, GIB, kind)), 0, 0)
        assert (size > GIB) == (kind in measured)


def test_what_pytorch_already_holds_is_counted_once(tiny_model, monkeypatch):
    monkeypatch.setattr(pytorch_size, "installed_size", lambda: PytorchSize(2 * GIB, GIB))
    options = EngineOptions(model=str(tiny_model()), gpu_memory_utilization=1)
    files = resolve(options)
    empty, running, beside_data = (
        estimate(options, files, measure(device(DeviceMemory(16 * GIB, available * GIB)), files))
        for available in (16, 15, 11)
    )
    assert empty.room_bytes == running.room_bytes == beside_data.room_bytes + 4 * GIB
