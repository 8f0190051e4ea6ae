"""A round writes the cache in place and reads it as a view, and the plan knows the sizes."""

from dataclasses import replace

import pytest
import torch

from leadout.backends.paging import FULL

pytest.importorskip("mlx.core")

import mlx.core as mx

from leadout.backends.checking.samples import Samples
from leadout.backends.mlx import passes
from leadout.backends.mlx.backend import MlxBackend
from leadout.backends.mlx.memory import MlxMemory
from leadout.tools.doctor.card.random_laguna import LagunaShape, RandomLaguna
from support import gpu_blocks

SHAPE = LagunaShape(
    layers=2,
    hidden=128,
    kv_heads=2,
    full_heads=4,
    window_heads=6,
    window=64,
    dense_inner=128,
    expert_inner=128,
    experts=4,
    top_k=2,
    vocabulary=256,
    draft_layers=1,
    cache_dtype=torch.bfloat16,
)


def round_bytes(context, rows, shape=SHAPE):
    """The most that a draft and its round hold beyond what was there before."""
    backend = MlxBackend(mx.bfloat16)
    model, peaks = RandomLaguna(backend, shape, context + 64, 32), []
    for position in range(context, context + 3):
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        model.draft(position)
        backend.wait()
        model.round(position, [5] * rows, rows)
        backend.wait()
        peaks.append(mx.get_peak_memory() - before)
    return max(peaks)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_rounds_memory_grows_by_its_scores_alone(rows):
    short, long = 1024, 65536
    score_bytes = 2 * rows * SHAPE.full_heads
    growth = (round_bytes(long, rows) - round_bytes(short, rows)) / (long - short)
    # MLX's CPU device holds the scores, their mask and their softmax. The keys are 512 bytes.
    assert growth <= 3 * score_bytes + 8


def test_a_prefix_that_two_sequences_share_is_not_copied():
    backend, pages = MlxBackend(mx.bfloat16), 1024
    table = torch.arange(pages + 1).repeat(2, 1)
    table[1, -1] = pages + 5
    block = gpu_blocks.attention(Samples(), dim=128, group=2)(backend, table=table, pages=pages + 9)
    spans = torch.tensor([[slot, 1, 32 * pages, slot] for slot in (0, 1)], dtype=torch.int32)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(block(mx.ones((2, gpu_blocks.WIDTH)), spans))
    assert mx.get_peak_memory() - before < 32 * pages * 128 * 2 / 8  # an eighth of the keys


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("causal", [True, False])
def test_a_long_prefill_goes_in_bounded_dispatches_with_the_same_result(monkeypatch, causal, dtype):
    samples, calls, fused = Samples(), [], mx.fast.scaled_dot_product_attention
    bind = gpu_blocks.attention(samples, causal=causal)
    hidden = mx.array(samples.normal(300, gpu_blocks.WIDTH))

    def second_chunk():
        block = bind(backend := MlxBackend(), dtype)
        for first, rows in ((0, 100), (100, 200)):
            calls.clear()
            spans = torch.tensor([[0, rows, first, 0]], dtype=torch.int32)
            mx.eval(result := block(hidden[first : first + rows], spans))
            backend.wait()
        return result

    def noting(queries, keys, *others, **options):
        calls.append((queries.shape[2], keys.shape[2]))
        return fused(queries, keys, *others, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", noting)
    whole = second_chunk()
    assert calls == [(200, 300)]
    monkeypatch.setattr(passes, "_DISPATCH_PRODUCTS", 70 * 300 * 96)
    assert mx.allclose(second_chunk(), whole, atol=1e-5)
    assert calls == [*zip((64, 64, 72), (164, 228, 300) if causal else [300] * 3, strict=True)]


@pytest.mark.parametrize("keys", [2048, 65_536, 262_144, 2**20])
@pytest.mark.parametrize("rows", [1, 9, 169, 2048])
def test_no_dispatch_of_laguna_has_much_over_a_trillion_operations(rows, keys):
    parts = passes.dispatches(rows, keys, 48 * 128)
    assert [row for part in parts for row in part] == list(range(rows))
    assert max(map(len, parts)) * keys * 48 * 128 * 4 < 1.2e12
    assert len(parts) == 1 or (keys > 2048 and min(map(len, parts)) > 8)


def test_an_8_bit_cache_is_not_widened_in_a_round():
    """The CPU device copies the codes of a strided view before a product. Metal does not."""
    shape, context = replace(SHAPE, cache_dtype=torch.int8), 32768
    assert round_bytes(context, 1, shape) < 2.2 * context * shape.kv_heads * (shape.head_dim + 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("dim", [32, 96, 256])
@pytest.mark.parametrize("floats", [mx.bfloat16, mx.float32])
def test_the_plan_has_a_pages_true_size(dtype, dim, floats):
    backend = MlxBackend(floats)
    block = gpu_blocks.attention(Samples(), dim=dim, kv_heads=2)(backend, dtype)
    planned = 32 * 2 * MlxMemory(floats.size).token_bytes(dtype, dim)
    assert backend.page_copier({FULL: [block]}).page_bytes == {FULL: planned}
