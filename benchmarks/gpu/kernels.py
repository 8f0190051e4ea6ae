"""Each kind of kernel beside PyTorch's: cuBLAS, its attention and its grouped product.

PyTorch has no kernels for our formats, so it gets BF16. Compare each side with its own floor.

On an H100, two things keep a round of one row from its floor: a layer's small kernels take about 30
of its 110 microseconds, and the experts' first product has too few programs to fill the card.
"""

import gc
from dataclasses import replace
from functools import partial
from itertools import repeat
from statistics import median

import torch
from torch.nn import functional

from leadout.backends.checking.samples import Samples
from leadout.backends.cuda.graphs import GraphRecorder
from leadout.backends.cuda.products import Groups, Product, Projections, expert_block, multiply
from leadout.backends.cuda.tiers import Resident
from leadout.backends.cuda.weights import pack
from leadout.backends.interface import AttentionSettings, AttentionWeights, Rotary
from leadout.backends.paging import PAGE_TOKENS, PagedCache
from leadout.tools.doctor.card.random_laguna import BF16, INT8
from leadout.tools.doctor.card.timing import Stopwatch

_MOST_COPIES = 64
_DECODE_ROWS = (1, 8, 16)


class Contest:
    def __init__(self, setup, backend, ceilings, results):
        self.setup, self.shape, self.backend = setup, setup.shape, backend
        self.device, self.run, self.samples = backend._device, backend._run, Samples(backend.device)
        self._ceilings, self._results = ceilings, results

    def copies(self, nbytes):
        return range(min(-(-self.setup.rotated_bytes // nbytes), _MOST_COPIES))

    def normal(self, *shape):
        return self.samples.normal(*shape).bfloat16()

    @torch.inference_mode()
    def time(self, name, ours, theirs, sizes, operations, *, capture_theirs=True):
        """Each side is a call for each copy of its weights. Graphs keep Python out of the times."""
        sides = []
        gc.collect()  # A graph that was destroyed during a capture would spoil it.
        for calls, captured in [(ours, True), (theirs, capture_theirs)]:
            work = partial(_call_all, calls)
            sides.append((GraphRecorder(self.device)(work) if captured else work, len(calls)))
        watch, seconds = Stopwatch(self.backend, samples=1), [[], []]
        for _ in range(self.setup.samples):
            for (work, count), found in zip(sides, seconds, strict=True):
                found.append(watch(work)[0] / count)
        own, peers = map(median, seconds)
        floors = [self._ceilings.floor_seconds(size, operations) for size in sizes]
        self._results(
            name,
            us=1e6 * own,
            share_of_peak=floors[0] / own,
            pytorch_us=1e6 * peers,
            pytorch_share_of_peak=floors[1] / peers,
        )


def _call_all(calls):
    for call in calls:
        call()


def dense_products(contest):
    shape, heads = contest.shape, contest.shape.window_heads * contest.shape.head_dim
    for name, size in {
        "queries, keys and values": (heads + 2 * shape.kv_heads * shape.head_dim, shape.hidden),
        "attention's output": (shape.hidden, heads),
        "head": (shape.vocabulary, shape.hidden),
    }.items():
        plain = [contest.normal(*size) for _ in contest.copies(2 * size[0] * size[1])]
        for coding in (INT8, BF16):
            matrix = contest.samples.matrix(coding, *size)
            bind = partial(Projections.bind, contest.device, [matrix], contest.run)
            bound = [bind() for _ in contest.copies(matrix.nbytes)]
            for rows in _DECODE_ROWS if name == "head" else (*_DECODE_ROWS, contest.setup.prompt):
                source = contest.normal(rows, size[1])
                contest.time(
                    f"{name}, {coding.kind}, {rows} row(s)",
                    [partial(each, source) for each in bound],
                    [partial(functional.linear, source, each) for each in plain],
                    (matrix.nbytes, plain[0].nbytes),
                    2 * rows * size[0] * size[1],
                )


def expert_products(contest):
    """The gate and up projections. Each copy of the work has a routing of its own."""
    shape, device = contest.shape, contest.device
    matrix = contest.samples.matrix(shape.expert_coding, shape.expert_inner, shape.hidden)
    packed = pack(matrix, device.place, contest.run)
    record = torch.cat(2 * packed.parts)
    housed = Resident(device).house(shape.experts, repeat(record, shape.experts))
    gates, ups = (packed.repeated(shape.experts, start) for start in (0, len(record) // 2))
    for expert in range(shape.experts):
        gates.put(expert, packed)
        ups.put(expert, packed)
    plain = contest.normal(2 * shape.expert_inner, shape.hidden).repeat(shape.experts, 1, 1).mT
    for rows in (*_DECODE_ROWS, contest.setup.prompt):
        choices, source = rows * shape.top_k, contest.normal(rows, shape.hidden)
        out = device.empty(choices, gates.width, dtype=torch.bfloat16)
        gathered, ours, theirs, used = contest.normal(choices, shape.hidden), [], [], []
        for seed in contest.copies(2 * min(choices, shape.experts) * matrix.nbytes):
            groups, counts = _routing(shape, rows, seed, device, housed.addresses)
            ours.append(partial(multiply, device, [Product(source, gates, out, ups, groups)]))
            ends = counts.cumsum(0).to(device.place, torch.int32)
            theirs.append(partial(torch._grouped_mm, gathered, plain, ends))
            used.append(int(counts.count_nonzero()))
        experts = sum(used) / len(used)
        contest.time(
            f"experts' gate and up, {rows} row(s)",
            *(ours, theirs, (2 * experts * matrix.nbytes, experts * plain[0].nbytes)),
            4 * choices * shape.expert_inner * shape.hidden,
            # On other cards it reads the groups' sizes on the host.
            capture_theirs=device.card.capability[0] in (9, 10),
        )


def _routing(shape, rows, seed, device, addresses):
    scores = torch.rand(rows, shape.experts, generator=torch.Generator().manual_seed(seed))
    chosen = scores.topk(shape.top_k).indices.flatten()
    counts = chosen.bincount(minlength=expert_block(shape.experts))
    order = chosen.argsort()
    members = torch.zeros(shape.experts, rows, dtype=torch.long)
    places = torch.arange(len(chosen)) - (counts.cumsum(0) - counts)[chosen[order]]
    members[chosen[order], places] = order
    lists = (each.to(device.place, torch.int32) for each in (counts, members, chosen))
    return Groups(*lists, device.empty(len(chosen)), addresses), counts[: shape.experts]


def attentions(contest):
    setup, shape = contest.setup, contest.shape
    for window, heads, context, row_counts in [
        (shape.window, shape.window_heads, shape.window, (1, 8)),
        (None, shape.full_heads, setup.prompt, (1, 8, setup.prompt)),
        (None, shape.full_heads, setup.depth, (1, 8)),
    ]:
        size = 2 * context * shape.kv_heads * shape.head_dim
        blocks = [
            _attention(contest, window, heads, context)
            for _ in contest.copies(size * shape.cache_dtype.itemsize)
        ]
        caches = [
            contest.normal(2, 1, shape.kv_heads, context, shape.head_dim)
            for _ in contest.copies(2 * size)
        ]
        for rows in row_counts:
            queries = contest.normal(rows, heads, shape.head_dim)
            own = blocks[0].empty_queries(rows)
            own.values.copy_(queries)
            if own.scales is not None:
                own.scales.fill_(1)
            spans = torch.tensor([[0, rows, context - rows, 0]], dtype=torch.int32)
            spans = spans.to(contest.backend.device)
            contest.time(
                f"attention, {'window' if window else 'context'} of {context:,}, {rows} row(s)",
                [partial(block.attend, own, None, spans) for block in blocks],
                [partial(_pytorch_attention, queries, *cache) for cache in caches],
                (size * shape.cache_dtype.itemsize, 2 * size),
                4 * heads * shape.head_dim * rows * (context - rows / 2),
            )


def _pytorch_attention(queries, keys, values):
    """In its fastest form: a round is unmasked, with a key head's queries as one sequence."""
    if len(queries) == keys.shape[2]:
        by_head = queries.transpose(0, 1)[None]
        return functional.scaled_dot_product_attention(
            by_head, keys, values, is_causal=True, enable_gqa=True
        )
    folded = queries.view(1, keys.shape[1], -1, keys.shape[3])
    return functional.scaled_dot_product_attention(folded, keys, values)


def _attention(contest, window, heads, context):
    shape, matrix = contest.shape, partial(contest.samples.matrix, INT8)
    dim, width, pages = shape.head_dim, shape.hidden, -(-context // PAGE_TOKENS)
    weights = AttentionWeights(
        input_norm=contest.samples.norm(width),
        query=matrix(heads * dim, width),
        key=matrix(shape.kv_heads * dim, width),
        value=matrix(shape.kv_heads * dim, width),
        output=matrix(width, heads * dim),
    )
    settings = AttentionSettings(head_dim=dim, rotary=Rotary((1.0,)), score_scale=dim**-0.5)
    table = torch.randperm(pages)[None].to(contest.backend.device, torch.int32)
    cache = PagedCache(page_table=table, pages=pages, dtype=shape.cache_dtype)
    block = contest.backend.attention(weights, replace(settings, window=window), cache, 1.0)
    for stored in (block._keys, block._values):
        stored.copy_(contest.samples.normal(len(stored)))
    if block._scales is not None:
        block._scales.fill_(1)
    return block


def compare_kernels(setup, backend, ceilings, results):
    contest = Contest(setup, backend, ceilings, results)
    for kind in (dense_products, expert_products, attentions):
        kind(contest)
        torch.cuda.empty_cache()
