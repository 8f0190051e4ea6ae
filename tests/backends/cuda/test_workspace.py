"""What PyTorch's allocator takes from the card, against the plan."""

import random
from contextlib import closing

import pytest
import torch

pytest.importorskip("triton")

from leadout.backends.cuda import memory
from leadout.backends.cuda.backend import CudaBackend
from leadout.backends.cuda.device import Device
from leadout.backends.device_memory import release_gpu_memory
from leadout.backends.interface import Pick
from leadout.config.engine import EngineOptions
from leadout.loader.estimate import round_shape
from leadout.models.precision import Conversion
from leadout.tools.doctor.card.random_laguna import LagunaShape, RandomLaguna
from support import engines, tiny

ROWS = 8192
# Tensors of up to 1 MiB come from other blocks, which the plan counts with CUDA itself.
SMALL_BLOCKS = 8 * 2**20


def test_rounds_of_laguna_in_any_order_stay_in_the_workspace(gpu, device, monkeypatch):
    if gpu:  # which would take days to run these kernels
        monkeypatch.setattr(Device, "start", lambda *launch: None)
    backend = CudaBackend(device, enforce_eager=True)
    widths = LagunaShape(layers=3, experts=10, draft_layers=1, vocabulary=25_088)
    model = RandomLaguna(backend, widths, ROWS, ROWS)
    options = EngineOptions(model="laguna")
    shape = round_shape(options, model.layout, model.draft_layout, Conversion(), ROWS)

    def growth(prepare):
        release_gpu_memory()
        before, generator = torch.cuda.memory_reserved(), random.Random(0)
        prepare()
        for rows in [3000, *generator.sample(range(1, ROWS), 4), ROWS, 100, ROWS]:
            outputs = min(rows, shape.logit_rows)
            logits = model.round(0, [0] * rows, outputs)
            backend.pick(logits, [Pick(row) for row in range(outputs)])
            del logits
            model.draft(0)
        return torch.cuda.memory_reserved() - before

    planned = memory.workspace_bytes(shape)
    assert growth(lambda: backend.bind_workspace(shape)) <= planned + SMALL_BLOCKS
    assert growth(lambda: None) > 1.5 * planned


@pytest.mark.parametrize("offloaded_layers", [0, 3])
def test_an_engine_takes_its_workspace_at_the_start_and_stays_within_its_plan(
    gpu, checkpoints, monkeypatch, offloaded_layers
):
    if gpu:
        monkeypatch.setattr(torch.cuda.get_device_properties(0), "is_integrated", False)
    monkeypatch.setattr(memory, "RUNTIME_BYTES", SMALL_BLOCKS)
    options = {"backend": "cuda", "threads": None, "max_model_len": 512, "enforce_eager": True}
    options |= {"kv_cache_memory_bytes": 2**24, "n_cpu_moe": offloaded_layers}
    release_gpu_memory()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with closing(
        engines.start(checkpoints[0], {"model": str(checkpoints[1])}, **options)
    ) as engine:
        started = torch.cuda.memory_reserved()
        engines.ask(engine, engines.request(tiny.random_tokens(200), max_tokens=2))
        assert torch.cuda.memory_reserved() <= started + SMALL_BLOCKS
        planned = sum(engine.info.memory_plan.values())
        assert torch.cuda.max_memory_reserved() - before <= planned
