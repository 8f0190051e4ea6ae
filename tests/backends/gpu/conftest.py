"""The cuda back end's tests run natively on a GPU, and elsewhere under Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from leadout.backends.reference.backend import ReferenceBackend


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """It works out whether each integer operation overflows, and then ignores the answer."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = replace(builder.options, sanitize_overflow=False)


@pytest.fixture(scope="session")
def many_rows(device):
    """Enough for the shapes of a prefill."""
    return device.card.few_rows + 2


@pytest.fixture(scope="session")
def device():
    from leadout.backends.cuda.device import open_device

    return open_device(0)


@pytest.fixture(scope="session")
def cuda(device):
    from leadout.backends.cuda.backend import CudaBackend

    return CudaBackend(device)


@pytest.fixture(scope="session")
def reference():
    return ReferenceBackend(torch.device("cpu"))


@pytest.fixture
def samples():
    from leadout.backends.cuda.samples import Samples

    return Samples()


@pytest.fixture(scope="session")
def fp4_cores(device):
    from leadout.backends.cuda.products import has_fp4_cores

    if device.card.capability < (10, 0) or not has_fp4_cores(device):
        pytest.skip("Triton has no FP4 tensor cores on this card")
