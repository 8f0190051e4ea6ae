"""Which back end a machine gets, and what is refused."""

import logging
from types import SimpleNamespace

import pytest
import torch

from leadout.backends import select
from leadout.backends.cuda import requirements
from leadout.backends.select import create_backend, rank_backend
from leadout.config.engine import EngineOptions
from leadout.errors import OptionError


def test_options_without_an_effect_are_reported(caplog):
    with caplog.at_level(logging.WARNING):
        create_backend("reference", 3, enforce_eager=True)
    assert "thread count has no effect" in caplog.text and "--enforce-eager has no" in caplog.text


def test_the_cpu_refuses_w4a4():
    with pytest.raises(OptionError, match="cpu back end has no 4-bit activations"):
        create_backend("cpu", w4a4=True)


@pytest.fixture
def machine(monkeypatch):
    """Mocks PyTorch's build, the driver and the card."""

    def install(*, card=None, driver=13, build="13.0"):
        major, minor = card or (0, 0)
        properties = SimpleNamespace(name="Card", major=major, minor=minor)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(card))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(card)))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: properties)
        for module in (requirements, select):
            monkeypatch.setattr(module, "driver_cuda", lambda: driver)

    pytest.importorskip("triton")
    return install


@pytest.mark.parametrize("card", [(8, 0), (8, 6), (8, 9), (9, 0), (12, 1)])
def test_auto_takes_a_card_from_sm_80_on(machine, caplog, card):
    machine(card=card)
    assert select.chosen_backend("auto") == "cuda" and not caplog.text


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"card": (7, 5)}, "the Card is sm_75, and the kernels need sm_80"),
        ({"driver": 12}, "CUDA 13 needs driver 580 or later, and this driver ends at CUDA 12"),
        ({"build": "14.1"}, "CUDA 14 needs a newer driver"),
        ({"build": None}, "it is not a CUDA build"),
        ({}, "check nvidia-smi and CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_card_that_cannot_be_used_gives_the_cpu_and_the_reason(machine, caplog, parts, reason):
    machine(**parts)
    backend = rank_backend(EngineOptions(model="any"), 0)
    [warning] = caplog.messages
    assert backend.description.startswith("cpu") and reason in warning
    with pytest.raises(OptionError, match=f"{reason}.*; or use --backend cpu"):
        create_backend("cuda")
    assert create_backend("reference").device.type == "cpu"


def test_a_triton_that_is_too_old_gives_the_cpu(machine, monkeypatch, caplog):
    machine(card=(8, 6))
    monkeypatch.setattr("triton.__version__", "3.5.1")
    assert select.chosen_backend("auto") == "cpu" and "this is 3.5.1" in caplog.text


def test_a_machine_without_a_card_is_told_nothing(machine, caplog):
    machine(driver=None)
    assert create_backend("auto").description.startswith("cpu") and not caplog.text


def test_a_second_gpu_that_is_not_there(machine):
    machine(card=(8, 9))
    with pytest.raises(OptionError, match="shows 1; lower --tensor-parallel-size"):
        create_backend("cuda", gpu=1)
