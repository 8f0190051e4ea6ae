"""The cuda back end's tests run on a GPU, or under `-m emulated` on an emulated one."""

import json
from contextlib import nullcontext

import pytest
import torch

from support.gpu_bare import stand_in_for_absent_packages

stand_in_for_absent_packages()


@pytest.fixture(scope="session")
def emulated_gpu(pytestconfig):
    from support.emulator.gpu import EmulatedGpu
    from support.emulator.kernel import build_machine
    from support.gpu_cards import CARDS

    machine = build_machine(pytestconfig.cache.mkdir("emulator"))
    return EmulatedGpu(machine, CARDS[pytestconfig.option.emulated_card])


@pytest.fixture(scope="module", autouse=True)
def gpu(request):
    """The emulated one, or `None`."""
    if "emulated" not in request.config.option.markexpr:
        from support.gpu_cards import with_mma_sync

        with with_mma_sync() if request.config.option.mma_sync else nullcontext():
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
    from leadout.backends.reference.backend import ReferenceBackend

    return ReferenceBackend(torch.device("cpu"))


@pytest.fixture
def samples():
    from leadout.backends.checking.samples import Samples

    return Samples()


@pytest.fixture(scope="module")
def fp4_cores(device):
    from leadout.backends.cuda.products import has_fp4_cores

    if device.card.capability < (10, 0) or not has_fp4_cores(device):
        pytest.skip("Triton has no FP4 tensor cores on this card")


@pytest.fixture(scope="session")
def tiny_shape():
    from leadout.tools.doctor.card.random_laguna import LagunaShape

    widths = {"hidden": 64, "head_dim": 32, "dense_inner": 64, "expert_inner": 64}
    heads = {"kv_heads": 1, "full_heads": 2, "window_heads": 3}
    counts = {"layers": 2, "experts": 3, "top_k": 2, "draft_layers": 1, "taps": 1}
    return LagunaShape(window=20, vocabulary=96, **widths, **heads, **counts)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory, tiny_model):
    """A tiny Laguna, and a drafter for it that needs no other package to write."""
    from support import laguna_files

    config = json.loads((tiny_model() / "config.json").read_text())
    folder = tmp_path_factory.mktemp("bare") / "drafter"
    options = {"layers": 2, "variant": "laguna", "block_size": 16}
    return tiny_model(), laguna_files.write_random_drafter(folder, config, **options)


@pytest.fixture
def waits_by_round(gpu, monkeypatch, request):
    """From the end of one round to the end of the next, so the scheduler's work counts too.

    A round that ends with work still queued is `None`, unless the parameter allows that.
    """
    from leadout.engine.pacing import Pacer

    rounds, observe, before = [], Pacer.observe, [len(gpu.stream.waits)]

    def observing(pacer, *arguments):
        is_sound = gpu.stream.is_idle or getattr(request, "param", "") == "may queue"
        rounds.append(gpu.stream.waits[before[0] :] if is_sound else None)
        before[0] = len(gpu.stream.waits)
        observe(pacer, *arguments)

    monkeypatch.setattr(Pacer, "observe", observing)
    return rounds
