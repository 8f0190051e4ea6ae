"""The cuda back end's tests run on a GPU, or under `-m emulated` on an emulated one."""

import pytest
import torch

from leadout.backends.reference.backend import ReferenceBackend


@pytest.fixture(scope="session")
def emulated_gpu(pytestconfig):
    from emulator.gpu import EmulatedGpu
    from emulator.kernel import build_machine
    from gpu_cards import CARDS

    machine = build_machine(pytestconfig.cache.mkdir("emulator"))
    return EmulatedGpu(machine, CARDS[pytestconfig.option.emulated_card])


@pytest.fixture(scope="module", autouse=True)
def gpu(request):
    """The emulated one, or `None`."""
    if "emulated" not in request.config.option.markexpr:
        yield None
        return
    with request.getfixturevalue("emulated_gpu").installed() as emulated:
        yield emulated


@pytest.fixture(scope="module")
def many_rows(device):
    """Enough for the shapes of a prefill."""
    return device.card.few_rows + 2


@pytest.fixture(scope="module")
def device(gpu):
    from leadout.backends.cuda.device import open_device

    return open_device(0)


@pytest.fixture(scope="module")
def cuda(device):
    from leadout.backends.cuda.backend import CudaBackend

    return CudaBackend(device)


@pytest.fixture(scope="module")
def reference():
    return ReferenceBackend(torch.device("cpu"))


@pytest.fixture
def samples():
    from leadout.backends.cuda.samples import Samples

    return Samples()


@pytest.fixture(scope="module")
def fp4_cores(device):
    from leadout.backends.cuda.products import has_fp4_cores

    if device.card.capability < (10, 0) or not has_fp4_cores(device):
        pytest.skip("Triton has no FP4 tensor cores on this card")
