"""What a machine with a GPU gets, and what is refused there."""

import pytest

pytest.importorskip("triton")

from leadout.backends.select import create_backend
from leadout.errors import OptionError


def test_auto_takes_the_gpu_with_graphs():
    description = create_backend("auto").description
    assert description.startswith("cuda") and "with CUDA graphs" in description


def test_w4a4_is_refused_where_it_would_be_emulated(device, monkeypatch):
    monkeypatch.setattr("leadout.backends.cuda.device.open_device", lambda gpu: device)
    monkeypatch.setattr(device, "card", device.card._replace(capability=(9, 0)))
    with pytest.raises(OptionError, match=r"\(sm_90\) has no FP4 tensor cores; leave out"):
        create_backend("cuda", w4a4=True)
    monkeypatch.setattr(device, "card", device.card._replace(capability=(12, 1)))
    monkeypatch.setattr("leadout.backends.cuda.products.has_fp4_cores", lambda device: False)
    with pytest.raises(OptionError, match=r"\(sm_121\), and would emulate them slowly; upgrade"):
        create_backend("cuda", w4a4=True)
