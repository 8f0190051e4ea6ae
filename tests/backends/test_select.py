"""Which back end a machine gets, and what is refused."""

import logging

import pytest
import torch

from leadout.backends.select import create_backend
from leadout.errors import OptionError


@pytest.fixture
def card(monkeypatch):
    """Returns a function that makes the interpreter pass for a card of a given capability."""
    pytest.importorskip("triton")
    from leadout.backends.cuda import device

    found = device.open_device(0)
    monkeypatch.setattr(device, "open_device", lambda gpu: found)
    return lambda *capability: setattr(found, "card", found.card._replace(capability=capability))


def test_auto_takes_a_gpu_if_there_is_one(card, monkeypatch):
    for has_gpu, name in [(False, "cpu"), (True, "cuda")]:
        monkeypatch.setattr(torch.cuda, "is_available", lambda has_gpu=has_gpu: has_gpu)
        assert create_backend("auto").description.startswith(name)


def test_options_without_an_effect_are_reported(caplog):
    with caplog.at_level(logging.WARNING):
        create_backend("reference", 3, enforce_eager=True)
    assert "thread count has no effect" in caplog.text and "--enforce-eager has no" in caplog.text


def test_w4a4_is_refused_where_it_would_be_emulated(card, monkeypatch):
    with pytest.raises(OptionError, match="cpu back end has no 4-bit activations"):
        create_backend("cpu", w4a4=True)
    card(9, 0)
    with pytest.raises(OptionError, match=r"\(sm_90\) has no FP4 tensor cores; leave out"):
        create_backend("cuda", w4a4=True)
    card(12, 1)
    monkeypatch.setattr("leadout.backends.cuda.products.has_fp4_cores", lambda device: False)
    with pytest.raises(OptionError, match=r"\(sm_121\), and would emulate them slowly; upgrade"):
        create_backend("cuda", w4a4=True)


@pytest.mark.parametrize(
    ("available", "gpu", "message"),
    [(False, 0, "sees no NVIDIA GPU"), (True, 1, "shows 1; lower --tensor-parallel-size")],
)
def test_a_gpu_that_is_not_there(monkeypatch, available, gpu, message):
    pytest.importorskip("triton")
    monkeypatch.setattr("leadout.backends.cuda.device.INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(OptionError, match=message):
        create_backend("cuda", gpu=gpu)
