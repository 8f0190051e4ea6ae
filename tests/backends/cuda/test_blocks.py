"""Attention and feed-forward blocks against the reference, and their rows' independence."""

import functools
import random
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from leadout.backends.checking.kinds import clear_rows
from leadout.backends.cuda.residual import run_blocks
from leadout.backends.interface import Experts, Routing
from leadout.backends.paging import PAGE_TOKENS
from leadout.errors import CheckpointError, OptionError
from support.gpu_blocks import (
    BF16,
    FP8,
    INT8,
    NVFP4,
    ROUTINGS,
    WIDTH,
    added,
    attention,
    routing_error,
)

SIGMOID = Routing(top_k=2, score="sigmoid", normalize=True, scale=2.5)


def experts_read(backend):
    backend.wait()
    return backend.experts_read


def errors(found, expected):
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


def share_context(samples, ours, theirs, *spans):
    """The reference writes both caches."""
    for part in theirs.pages:
        part.zero_()
    rows = samples.normal(sum(span[1] for span in spans), WIDTH)
    theirs.write_context(rows, torch.tensor(spans), normalize=False)
    keys, values = theirs._storage.unflatten(0, (-1, PAGE_TOKENS)).unbind(2)
    ours._keys.view(keys.dtype).copy_(keys.permute(0, 2, 1, 3).flatten())
    ours._values.view(keys.dtype).copy_(values.permute(0, 2, 3, 1).flatten())
    if ours._scales is not None:
        ours._scales.copy_(theirs._scales[..., 0].unflatten(0, (-1, PAGE_TOKENS)).transpose(1, 3))


def feed_forward(samples, routing=SIGMOID, codings=(NVFP4,) * 3, shared=(INT8,) * 3, count=3):
    mlps = [samples.mlp(codings, WIDTH, 64) for _ in range(count)]
    router, bias = samples.matrix(BF16, count, WIDTH), samples.normal(count) / 5
    experts = routing and Experts(routing, router, bias if routing.normalize else None, mlps)
    return samples.norm(WIDTH), experts, shared and samples.mlp(shared, WIDTH, 160), 0.6


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"group": 1, "gates": 0, "norms": False, "pairs": 16}),
        (FP8, {"window": 40, "kv_heads": 2, "group": 2}),
        (torch.int8, {"dim": 128, "kv_heads": 2, "group": 6}),
        (torch.int8, {"window": 70, "dim": 48, "gates": 48}),
        (torch.bfloat16, {"window": 70, "dim": 48, "gates": 48}),
    ],
)
def test_attention_across_lanes_whatever_the_chunks(
    cuda, reference, samples, many_rows, dtype, options
):
    bind, hidden = attention(samples, **options), samples.normal(10, WIDTH)
    blocks = bind(cuda, dtype), bind(reference, dtype)
    share_context(samples, *blocks, [0, 251, 0, 1])
    expected = added(reference, blocks[1], hidden, [0, 10, 251, 1])
    # Rows that belong to no span make it a prefill.
    padded = torch.cat([hidden, torch.full((many_rows - 10, WIDTH), torch.nan)])
    whole = added(cuda, blocks[0], padded, [0, 10, 251, 1])[:10]
    assert errors(whole, expected).max() < (0.06 if dtype == FP8 else 0.02)
    for first, rows in [(4, 1), (3, 5)]:
        found = added(cuda, blocks[0], hidden[first : first + rows], [0, rows, 251 + first, 1])
        assert torch.equal(found, whole[first : first + rows])


@pytest.mark.parametrize(
    "options", [{"window": 40}, {"causal": False, "window": 9}, {"causal": False}]
)
def test_sequences_that_share_a_round(cuda, reference, samples, options):
    """The first sequence has more than one tile of queries."""
    bind, hidden = attention(samples, group=6, **options), samples.normal(17, WIDTH)
    blocks = bind(cuda), bind(reference)
    share_context(samples, *blocks, [0, 40, 0, 2], [40, 70, 0, 1])
    spans = [0, 12, 25, 2], [12, 1, 0, 0], [13, 4, 70, 1]
    found = added(cuda, blocks[0], hidden, *spans)
    assert errors(found, added(reference, blocks[1], hidden, *spans)).max() < 0.02
    assert torch.equal(added(cuda, blocks[0], hidden[13:], [0, 4, 70, 1]), found[13:])


def test_a_window_far_from_position_zero(cuda, reference, samples):
    """Table entries outside the window are not pages, and must never be followed."""
    start, bind = 781 * 256 + 100, attention(samples, group=1, window=260)
    table = torch.full((1, start // PAGE_TOKENS + 40), 2**30)
    table[0, start // PAGE_TOKENS :][:20] = torch.arange(20)
    blocks = bind(cuda, table=table), bind(reference, table=table)
    share_context(samples, *blocks, [0, 412, start, 0])
    hidden, last = samples.normal(4, WIDTH), [0, 4, start + 412, 0]
    found = added(cuda, blocks[0], hidden, last)
    assert errors(found, added(reference, blocks[1], hidden, last)).max() < 0.02


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({"window": 512, "group": 9}, 700),
        ({"window": 65, "group": 1}, 200),
        ({"window": 130, "group": 2, "causal": False}, 300),
        ({"window": 2100, "group": 2}, 2300),
        ({"group": 6}, 8192 + 200),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_in_any_round_at_any_position(
    cuda, reference, samples, many_rows, options, context
):
    """Rounds share their lanes among programs and a prefill does not. The last goes round them."""
    pages = (context + many_rows) // PAGE_TOKENS + 1
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(0))[None]
    bind, hidden = attention(samples, **options), samples.normal(many_rows, WIDTH)
    blocks = bind(cuda, table=table, pages=pages), bind(reference, table=table, pages=pages)
    share_context(samples, *blocks, [0, context, 0, 0])
    whole = added(cuda, blocks[0], hidden, [0, many_rows, context, 0])
    expected = added(reference, blocks[1], hidden, [0, many_rows, context, 0])
    assert errors(whole, expected).max() < 0.02
    choices = random.Random(context)
    for rows in (1, 1, 1, 2, 7, 8, 16, 63, 64, 65, 128):
        # Without causality a row sees the end of its span.
        last = many_rows - rows
        first = choices.randrange(last) if options.get("causal", True) else last
        found = added(cuda, blocks[0], hidden[first : first + rows], [0, rows, context + first, 0])
        assert torch.equal(found, whole[first : first + rows]), (first, rows)


@pytest.mark.emulated
def test_a_window_layer_of_laguna_is_ten_launches_that_fill_the_card(gpu, cuda, samples):
    bind, parts = attention(samples, window=512, group=9), feed_forward(samples)
    blocks = [bind(cuda, table=torch.arange(30)[None]), cuda.feed_forward(*parts)]
    blocks.append(cuda.tap(None, torch.empty(1, WIDTH, device=cuda.device)))
    before, chain = (
        len(gpu.stream.launches),
        functools.partial(run_blocks, cuda._device, 2 * blocks),
    )
    added(cuda, chain, samples.normal(1, WIDTH), [0, 1, 900, 0])
    launches = gpu.stream.launches[before:]
    assert len(launches) == 2 * 10 + 1
    # With its 8 key heads, that is 80 programs.
    assert dict(launches)["attend"] == (1, 1, 10)


def test_nans_that_an_earlier_request_left_in_a_page_reach_nobody(cuda, samples):
    bind, hidden = attention(samples, window=40), samples.normal(1, WIDTH)
    block = bind(cuda)
    assert added(cuda, block, torch.full((4, WIDTH), torch.nan)).isnan().all()
    assert torch.equal(added(cuda, block, hidden), added(cuda, bind(cuda), hidden))


def test_cards_that_cannot_convert_fp8_get_the_same_bits(cuda, samples, monkeypatch):
    bind, hidden = attention(samples, window=8), samples.normal(30, WIDTH)
    hidden[3] = torch.nan
    expected = added(cuda, bind(cuda, FP8), hidden)
    monkeypatch.setattr("leadout.backends.cuda.attention._OLDEST_WITH_FP8", (99, 0))
    block = bind(cuda, FP8)
    assert block._keys.dtype == torch.uint8 and expected[:3].isfinite().all()
    assert torch.equal(added(cuda, block, hidden).nan_to_num(7), expected.nan_to_num(7))


def test_heads_that_the_kernels_cannot_take(cuda, samples):
    with pytest.raises(OptionError, match="multiple of 16 up to 256, and this model's is 40"):
        attention(samples, dim=40)(cuda)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"routing": None, "shared": (BF16, INT8, NVFP4)},
        {
            "routing": Routing(top_k=2, score="softmax", normalize=False, softcap=1.5),
            "codings": (BF16,) * 3,
            "shared": None,
        },
    ],
)
def test_feed_forward_in_every_shape(cuda, reference, samples, many_rows, options):
    parts = feed_forward(samples, **options)
    hidden = clear_rows(samples, *parts[:2], many_rows)
    hidden[0] *= 1e6  # as on Laguna's attention sinks
    block, before = cuda.feed_forward(*parts), (experts_read(cuda), reference.experts_read)
    whole = added(cuda, block, hidden)
    expected = added(reference, reference.feed_forward(*parts), hidden)
    assert errors(whole, expected)[1:].max() < 0.02 and whole.isfinite().all()
    assert experts_read(cuda) - before[0] == reference.experts_read - before[1]
    for rows in (2, 17):
        assert torch.equal(added(cuda, block, hidden[-rows:]), whole[-rows:])


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_every_row_takes_the_references_experts(cuda, routing):
    assert routing_error(cuda, routing) < 0.02


def test_many_experts_and_a_row_of_nans(cuda, reference, samples):
    routing = replace(SIGMOID, top_k=3)
    parts = feed_forward(samples, routing, (BF16,) * 3, None, count=257)
    parts[1].selection_bias[-1] = 2
    hidden = samples.normal(3, WIDTH)
    expected = added(reference, reference.feed_forward(*parts), hidden)
    hidden[1] = torch.nan
    found = added(cuda, cuda.feed_forward(*parts), hidden)
    assert found[1].isnan().all() and errors(found, expected)[::2].max() < 0.02


def test_w4a4_experts_use_their_own_input_scales(cuda, reference, samples, many_rows, fp4_cores):
    codings = (NVFP4._replace(w4a4=True),) * 3
    norm, experts, _, scale = feed_forward(samples, codings=codings, shared=None)
    # This one clips nearly every input.
    experts.mlps[1] = replace(experts.mlps[1], up=replace(experts.mlps[1].up, input_scale=9000.0))
    hidden, parts = samples.normal(many_rows, WIDTH), (norm, experts, None, scale)
    expected = added(reference, reference.feed_forward(*parts), hidden)
    assert errors(added(cuda, cuda.feed_forward(*parts), hidden), expected).quantile(0.9) < 0.2


@pytest.mark.parametrize(
    ("coding", "message"),
    [(INT8, "expert 2 of a layer is stored in another"), (NVFP4._replace(w4a4=True), "only some")],
)
def test_experts_that_cannot_share_a_kernel(cuda, samples, coding, message):
    parts = feed_forward(samples)
    parts[1].mlps[2] = samples.mlp((NVFP4, NVFP4, coding), WIDTH, 64)
    with pytest.raises(CheckpointError, match=message):
        cuda.feed_forward(*parts)


def test_padding_in_a_graph_changes_nothing_and_reads_no_expert(cuda, device, samples):
    bind, parts = attention(samples, window=40), feed_forward(samples, shared=None, count=12)
    taps = device.empty(2, 6, WIDTH)

    def foreign(hidden, spans):
        return hidden * 2

    eager, graphed = (
        [bind(cuda), cuda.feed_forward(*parts), cuda.tap(None, out), foreign] for out in taps
    )
    chain = cuda.chain(graphed)
    for spans in [([0, 3, 0, 0],), ([0, 2, 3, 0], [2, 1, 0, 2], [3, 2, 0, 1]), ([0, 1, 5, 0],)]:
        hidden, counts = samples.normal(sum(span[1] for span in spans), WIDTH), [experts_read(cuda)]
        results = []
        for block in (functools.partial(run_blocks, device, eager), chain):
            results.append(added(cuda, block, hidden, *spans))
            counts.append(experts_read(cuda))
        assert torch.equal(*results) and torch.equal(*taps[:, : len(hidden)])
        assert counts[2] - counts[1] == counts[1] - counts[0]
