"""Small blocks that can be bound to the cuda back end and to the reference alike."""

from dataclasses import replace

import torch

from leadout.backends.checking.kinds import clear_rows
from leadout.backends.checking.samples import Samples
from leadout.backends.coding import Coding
from leadout.backends.interface import AttentionSettings, AttentionWeights, Experts, Rotary, Routing
from leadout.backends.paging import PagedCache
from support.rig import make_backend, worst_error

FP8 = torch.float8_e4m3fn
BF16, INT8, NVFP4 = Coding("bf16"), Coding("8bit", 32, torch.float16), Coding("nvfp4", 16, FP8)
WIDTH = 96
ROUTINGS = [
    Routing(top_k=10, score="sigmoid", normalize=True, scale=2.5),
    Routing(top_k=8, score="softmax", normalize=True),
    Routing(top_k=3, score="softmax", normalize=False, softcap=1.5),
]


def added(backend, block, hidden, *spans):
    table = torch.tensor(spans or [[0, len(hidden), 0, 0]], dtype=torch.int32)
    if backend.arithmetic.lower().startswith("mlx"):
        from support.mlx_backend import run_block

        return run_block(backend, block, hidden, table) - hidden
    result = block(hidden.to(backend.device, copy=True), table.to(backend.device))
    return result.cpu() - hidden


def attention(samples, *, dim=32, group=3, kv_heads=1, gates=1, norms=True, pairs=8, **settings):
    """Returns a function that binds the block to a back end, with a cache of its own."""
    heads = group * kv_heads
    weights = AttentionWeights(
        input_norm=samples.norm(WIDTH),
        query=samples.matrix(INT8, heads * dim, WIDTH),
        key=samples.matrix(INT8, kv_heads * dim, WIDTH),
        value=samples.matrix(BF16, kv_heads * dim, WIDTH),
        output=samples.matrix(BF16, WIDTH, heads * dim),
        query_norm=samples.norm(dim) if norms else None,
        key_norm=samples.norm(dim) if norms else None,
        gate=samples.matrix(BF16, heads * gates, WIDTH) if gates else None,
    )
    rotary = Rotary(tuple(100 ** (-i / pairs) for i in range(pairs)), 1.1)
    settings = AttentionSettings(head_dim=dim, rotary=rotary, score_scale=dim**-0.5, **settings)

    def bind(backend, dtype=torch.bfloat16, table=None, pages=30):
        if table is None:
            table = torch.randperm(30, generator=torch.Generator().manual_seed(0)).view(3, 10)
        table = table.to(backend.device, torch.int32)
        cache = PagedCache(page_table=table, pages=pages, dtype=dtype)
        cache = replace(cache, key_scale=0.03, value_scale=0.011) if dtype == FP8 else cache
        return backend.attention(weights, settings, cache, 0.7)

    return bind


def routing_error(backend, routing):
    """Of the worst row, among 24 experts. Its inputs are far from any tie."""
    samples, count = Samples(), 24
    mlps = [samples.mlp((BF16,) * 3, WIDTH, 32) for _ in range(count)]
    bias = samples.normal(count) / 10 if routing.score == "sigmoid" else None
    norm, router = samples.norm(WIDTH), samples.matrix(BF16, count, WIDTH)
    experts = Experts(routing, router, bias, mlps)
    hidden = clear_rows(samples, norm, experts, 40)
    return worst_error(
        *(
            added(each, each.feed_forward(norm, experts, None, 1.0), hidden)
            for each in (backend, make_backend("reference"))
        )
    )
