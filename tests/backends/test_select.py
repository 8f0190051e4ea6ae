"""Which back end a machine gets, and what is refused."""

import logging

import pytest
import torch

from leadout.backends.select import create_backend
from leadout.errors import OptionError


def test_auto_takes_the_cpu_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert create_backend("auto").description.startswith("cpu")


def test_options_without_an_effect_are_reported(caplog):
    with caplog.at_level(logging.WARNING):
        create_backend("reference", 3, enforce_eager=True)
    assert "thread count has no effect" in caplog.text and "--enforce-eager has no" in caplog.text


def test_the_cpu_refuses_w4a4():
    with pytest.raises(OptionError, match="cpu back end has no 4-bit activations"):
        create_backend("cpu", w4a4=True)


@pytest.mark.parametrize(
    ("available", "gpu", "message"),
    [(False, 0, "sees no NVIDIA GPU"), (True, 1, "shows 1; lower --tensor-parallel-size")],
)
def test_a_gpu_that_is_not_there(monkeypatch, available, gpu, message):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(OptionError, match=message):
        create_backend("cuda", gpu=gpu)
