"""The start-up check passes sound kernels, and stops at wrong ones with a clear message."""

import pytest

pytest.importorskip("triton")

from gpu_model import BF16, TINY, RandomBinder, layer_layout
from leadout.backends.cuda import weights
from leadout.backends.cuda.check import CheckedBackend
from leadout.errors import OptionError


@pytest.fixture(scope="module")
def checked(device):
    return CheckedBackend(device)


def test_each_kind_of_block_passes_and_is_checked_once(checked, samples, monkeypatch, caplog):
    binder, layer = RandomBinder(checked, samples, TINY, 64), layer_layout(TINY, True, True)
    for _ in range(2):
        binder.linear((64, 64))
        binder.attention(layer.attention, 1.0)
        binder.feed_forward(layer, "dense", 1.0)
        monkeypatch.setattr(checked, "_compare", None)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_wrong_product_is_named(checked, samples, monkeypatch):
    tiles = weights._tiles
    monkeypatch.setattr(weights, "_tiles", lambda *arguments: tiles(*arguments).flip(3))
    with pytest.raises(OptionError, match=r"self-check failed on .* bf16 product differs .* try"):
        checked.linear(samples.matrix(BF16, 8, 32))


def test_a_compilers_failure_is_one_message(device, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler.\nmore\nPlease specify CC.")

    monkeypatch.setattr(device, "start", fail)
    with pytest.raises(OptionError, match=r"could not be compiled .* find C compiler.* specify CC"):
        CheckedBackend(device)
