"""Experts in the host's pinned memory: the same bits, through graphs, with no added wait."""

import itertools
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from leadout.backends.coding import Coding
from leadout.backends.cuda.backend import CudaBackend
from leadout.backends.interface import Experts, Routing
from leadout.backends.offload import Offload
from leadout.cache import experts as policy
from leadout.engine.pacing import Pacer
from leadout.speculation.policy import FixedDepth
from support import engines, tiny
from support.gpu_bare import is_installed

NVFP4, BF16 = Coding("nvfp4", 16, torch.float8_e4m3fn), Coding("bf16")
COUNT, WIDTH = 9, 128


def layers(backend, samples, codings):
    routing, blocks = Routing(top_k=2, score="softmax", normalize=True), []
    for coding in codings:
        mlps = [samples.mlp(coding, WIDTH, WIDTH) for _ in range(COUNT)]
        experts = Experts(routing, samples.matrix(BF16, COUNT, WIDTH), None, mlps)
        blocks.append(backend.feed_forward(samples.norm(WIDTH), experts, mlps[0], 1.0))
    return backend.chain(blocks)


def tiered(device, share, layer_count):
    backend = CudaBackend(device)
    sizes = {"total_bytes": 1000, "fast_bytes": int(1000 * share)}
    offload = Offload(experts=COUNT * layer_count, **sizes)
    return backend, backend.offload(offload, ())


@pytest.mark.parametrize(
    ("share", "last"),
    [(0, (NVFP4,) * 3), (0.4, (NVFP4,) * 3), (0.8, (Coding("iq4_nl"), BF16, Coding("q5_1")))],
)
def test_rows_keep_their_bits_while_experts_move(cuda, device, samples, many_rows, share, last):
    if last[0] != NVFP4 and not is_installed("gguf"):
        pytest.skip("gguf is not installed")
    codings, generator = [(NVFP4,) * 3, (NVFP4,) * 3, last], np.random.default_rng(0)
    backend, tiers = tiered(device, share, len(codings))
    resident, moved = (layers(each, type(samples)(), codings) for each in (cuda, backend))
    hidden = samples.normal(many_rows, WIDTH).to(device.place)
    spans = torch.zeros(1, 4, dtype=torch.int32, device=device.place)
    expected = resident(hidden.clone(), spans).clone()
    assert tiers.sizes[tiers.fast].sum() == pytest.approx(share * tiers.sizes.sum(), abs=60_000)
    for rows in (1, many_rows, 5, 40, many_rows):
        found = moved(hidden[:rows].clone(), spans)
        backend.wait()
        usage = tiers.take_usage()
        assert torch.equal(found, expected[:rows]) and usage.routed_rows.sum() == 2 * 3 * rows
        assert usage.misses == np.count_nonzero(usage.routed_rows[~tiers.fast])
        for size in np.unique(tiers.sizes):
            own = [np.flatnonzero((tiers.sizes == size) & (tiers.fast == x)) for x in (0, 1)]
            count = min(map(len, own))
            if count:
                tiers.swap(*(generator.permutation(each)[:count] for each in own))


@pytest.mark.emulated
def test_in_a_prefill_only_the_staging_kernel_reads_the_host(gpu, device, samples, many_rows):
    run = layers(tiered(device, 0.5, 1)[0], samples, [(NVFP4,) * 3])
    hidden = samples.normal(many_rows, WIDTH).to(device.place)
    spans = torch.zeros(1, 4, dtype=torch.int32, device=device.place)
    run(hidden[:1].clone(), spans)
    for rows, readers in [(1, ["product"] * 2), (many_rows, ["stage_experts"] * 5)]:
        gpu.reaching_the_host.clear()
        run(hidden[:rows].clone(), spans)
        assert [name for name in gpu.reaching_the_host if name != "route"] == readers


@pytest.fixture
def prefill(device, samples, many_rows):
    run = layers(tiered(device, 0, 1)[0], samples, [(NVFP4,) * 3])
    hidden = samples.normal(many_rows, WIDTH).to(device.place)
    spans = torch.zeros(1, 4, dtype=torch.int32, device=device.place)
    run(hidden[:1].clone(), spans)
    return lambda: run(hidden.clone(), spans)


@pytest.mark.emulated
def test_a_batch_of_experts_does_not_wait_for_the_products_of_the_one_before(
    gpu, prefill, monkeypatch
):
    lanes, access, behind = gpu.lanes, gpu.lanes.access, []

    def noting(name, *storages):
        if name == "stage_experts":
            behind.append(lanes.default.clock[lanes.default] - lanes.current.clock[lanes.default])
        access(name, *storages)

    monkeypatch.setattr(lanes, "access", noting)
    prefill()
    assert behind == [0, 2, 2, 2, 2]  # a batch has two products


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("wait", "kept", "fault"),
    [
        ("wait_event", 0, "stage_experts reads memory that another stream may still be writing"),
        ("wait_event", 2, "stage_experts writes memory that another stream may still be reading"),
        ("wait_stream", 0, "product reads memory that another stream may still be writing"),
        ("wait_stream", 3, "product reads memory that another stream may still be writing"),
    ],
)
def test_the_emulator_catches_a_missing_wait_between_streams(
    prefill, monkeypatch, wait, kept, fault
):
    from support.emulator.ordering import Lane
    from support.emulator.stream import CudaMisuseError

    prefill()
    sound, calls = getattr(Lane, wait), itertools.count()
    monkeypatch.setattr(Lane, wait, lambda *call: next(calls) >= kept or sound(*call))
    with pytest.raises(CudaMisuseError, match=fault):
        prefill()


@pytest.mark.emulated
def test_an_engine_gives_the_same_reply_and_waits_twice_a_round(gpu, checkpoints, monkeypatch):
    model, drafter = checkpoints
    monkeypatch.setattr(torch.cuda.get_device_properties(0), "is_integrated", False)
    options = {"backend": "cuda", "quantization": "nvfp4", "kv_cache_dtype": "int8"}
    options |= {"max_model_len": 512, "threads": None, "max_num_batched_tokens": 160}
    asked = engines.request(tiny.random_tokens(150), max_tokens=12, seed=1, ignore_eos=True)
    with closing(engines.start(model, **options)) as resident:
        expected = engines.ask(resident, asked).visible
    monkeypatch.setattr(policy, "_LEAST_LEAD", 0.0)
    monkeypatch.setattr(policy, "_ROWS_BETWEEN_MOVES", 1)
    waits, observe = [], Pacer.observe
    monkeypatch.setattr(
        Pacer, "observe", lambda *call: waits.append(len(gpu.stream.waits)) or observe(*call)
    )
    with closing(engines.start(model, {"model": str(drafter)}, n_cpu_moe=2, **options)) as engine:
        runner, launches = engine._runner, len(gpu.stream.launches)
        engine._runner = replace(runner, policy=FixedDepth(runner.policy._model, 3))
        placement = runner.experts._placement
        placement._scores[~placement.fast] += 100  # the warm-up has left nothing to move
        assert engines.ask(engine, asked).visible == expected
        assert engine.info.slow_tier == "host" and engine.stats().expert_misses > 0
    assert "swap_experts" in [name for name, _ in gpu.stream.launches[launches:]]
    assert np.diff(waits).max() == 2
