"""What a model takes on a machine under exactly these options. It chooses and measures nothing."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from leadout.backends.description import Description, SlowTier
from leadout.backends.memory import MemoryModel, RoundShape
from leadout.backends.paging import CACHE_DTYPES, FULL, CacheGroup, pages_for
from leadout.cache.disk.tier import buffer_bytes, buffer_size
from leadout.cache.sizing import CacheDemand, CachePlan
from leadout.config.engine import CacheType, EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.errors import OptionError
from leadout.loader import overheads
from leadout.loader.draft_head import with_cheap_head
from leadout.loader.machine import Machine
from leadout.loader.plan import MAX_DRAFT_ROWS, Placement, Plan
from leadout.loader.resolve import ModelFiles
from leadout.loader.weights import expert_bytes, layer_shape, weigh
from leadout.models.layout import DrafterLayout, ModelLayout
from leadout.models.precision import Conversion
from leadout.models.shard import check_divisible

# A copy of this many and its anchor are two full tiles of the kernels.
_COPY_DEPTH = 31
# A recurrent layer keeps the inputs of each row that it may have to take back.
_RECURRENT_COPY_DEPTH = 15


def estimate(options: EngineOptions, files: ModelFiles, machine: Machine) -> Plan:
    layout, sizes, ranks = files.layout, machine.device.sizes, options.tensor_parallel_size
    check_divisible(layout, ranks)
    speculative = options.speculative
    drafter = None if speculative.method == "ngram" else files.drafter
    if drafter:
        drafter = with_cheap_head(drafter, layout, speculative.draft_vocab_size, machine.device)
    draft = drafter.layout if drafter else None
    conversion = Conversion.choose(layout, options.quantization, options.dense_precision)
    precision = None if speculative.quantization == "none" else speculative.quantization
    drafter_conversion = Conversion(precision, precision)
    weights = weigh(files.matrix_groups, conversion, sizes, ranks)
    drafter_weights = weigh(drafter.matrix_groups if drafter else (), drafter_conversion, sizes)
    experts = sum(group.loaded_bytes for group in weights if group.kind == "experts")
    placement, passing = _placement(options, layout, machine.device, conversion, experts)

    length = options.max_model_len or layout.max_positions
    depth, dtype = _draft_depth(speculative, layout, draft), _cache_type(options, layout, sizes)
    chunk = options.max_num_batched_tokens or chunks(sizes, placement)[0]
    layer_pages = _layer_pages(layout, draft, dtype, sizes, ranks)
    page_bytes = Counter[CacheGroup]()
    for group, size in layer_pages:
        page_bytes[group] += size
    demand = CacheDemand(
        page_bytes=dict(page_bytes),
        max_model_len=length,
        max_num_seqs=options.max_num_seqs,
        max_round_rows=chunk + options.max_num_seqs + MAX_DRAFT_ROWS,
        # A drafter may write its whole block.
        max_draft_tokens=max(depth, draft.block_size - 1 if draft else 0),
        draft_rows=depth,
        slot_bytes=sum(
            layer.mixer.cached_heads // ranks * layer.mixer.head_slot_bytes(depth)
            for layer in layout.layers
        ),
        lookahead=draft.lookahead if draft else 0,
    )

    fixed = Counter(
        weights=sum(group.loaded_bytes for group in weights),
        drafter=sum(group.loaded_bytes for group in drafter_weights),
    )
    held = fixed.total()
    fixed["weights"] -= experts - placement.fast_bytes if placement else 0
    shape = round_shape(options, layout, draft, conversion, demand.max_round_rows)
    copied = sizes.CONTEXT_COPY_BYTES * max(each.mixer.shape.keys for each in layout.layers)
    fixed["workspaces"] = overheads.weight_rounding(fixed.total()) + passing + length * copied
    fixed["workspaces"] += max(
        sizes.round_bytes(shape), overheads.loading_bytes(layout, draft, held)
    )
    if options.kv_cache_dir and layout.is_recurrent:
        fixed["workspaces"] += buffer_size(page_bytes.values())
    if machine.memory.is_hosts:
        fixed["process"] = machine.process_bytes + sizes.HOST_BYTES
        fixed["drafter"] += overheads.drafter_host_bytes(layout, draft, options.max_num_seqs)
        fixed["process"] += buffer_bytes(page_bytes.values()) if options.kv_cache_dir else 0

    def rounding(pages: Mapping[CacheGroup, int]) -> int:
        """The most that it can be for a group that `pages` leaves out."""
        return sum(
            overheads.cache_rounding(pages[group] * size if group in pages else None)
            for group, size in layer_pages
        )

    asked, least = options.kv_cache_memory_bytes or 0, demand.least_bytes
    room = machine.memory.usable_bytes(options.memory_ceiling) - fixed.total() - rounding({})
    has_room = room >= asked and not (placement and placement.slow_bytes > machine.slow_bytes)
    budget = (asked or room) if has_room else 0
    fits, cache = least <= budget, _cache(options, machine.device, demand, budget)
    in_use: Mapping[CacheGroup, int] = cache.pages if asked else {FULL: pages_for(length)}
    parts = fixed + Counter(
        workspaces=rounding(in_use if fits else {}),
        kv_cache=demand.growing_bytes,
        windows=least - demand.growing_bytes,
        spare_cache=asked - least,
    )
    unlimited = replace(demand, max_model_len=layout.max_positions)
    return Plan(
        files=files,
        machine=machine,
        given=options,
        options=options,
        drafter=drafter,
        conversion=conversion,
        drafter_conversion=drafter_conversion,
        kv_cache_dtype=dtype,
        max_model_len=length,
        max_draft_tokens=depth,
        prefill_rows=chunk,
        weights=weights,
        placement=placement,
        fixed_parts=dict(+fixed),
        room_bytes=room,
        round_shape=shape,
        demand=demand,
        cache_budget=budget,
        cache=cache,
        fits=fits,
        longest_context=unlimited.longest_context(room + length * copied, token_bytes=copied)
        if copied and not asked
        else unlimited.longest_context(budget),
        parts=dict(parts),
        peak_bytes=fixed.total() + (asked or cache.nbytes) + rounding(cache.pages),
    )


def chunks(sizes: MemoryModel, placement: Placement | None) -> tuple[int, ...]:
    """The lengths that a prefill chunk may have, best first."""
    return placement.tier.chunks if placement else sizes.PREFILL_CHUNKS


def slow_tier(options: EngineOptions, layout: ModelLayout, device: Description) -> SlowTier | str:
    """Or why all the experts have to stay in the device's memory."""
    if not layout.is_mixture:
        return "this model has no routed experts"
    is_shared_out = options.tensor_parallel_size > 1 and isinstance(device.slow_tier, SlowTier)
    return "each rank keeps all of its share" if is_shared_out else device.slow_tier


def asked_share(options: EngineOptions, layout: ModelLayout) -> float:
    """Of the routed experts, which llama-server's flags would leave to the host."""
    named = [
        index < options.n_cpu_moe
        or any(
            re.search(each, f"blk.{index}.ffn_{name}_exps.weight") for each in options.cpu_tensors
        )
        for index, layer in enumerate(layout.layers)
        if layer.experts
        for name in ("gate", "up", "down")
    ]
    return sum(named) / len(named)


def _placement(
    options: EngineOptions,
    layout: ModelLayout,
    device: Description,
    conversion: Conversion,
    total: int,
) -> tuple[Placement | None, int]:
    """With the size of the device's buffers for slow experts."""
    if isinstance(tier := slow_tier(options, layout, device), str):
        return None, 0
    limits: list[float] = [total if (most := options.expert_memory_bytes) is None else most]
    if not tier.folder:
        limits += total - options.cpu_offload_gb * 2**30, total * (1 - asked_share(options, layout))
    if (fast := int(max(min(limits), 0))) >= total:
        return None, 0
    routed = [
        (len(each.mlps), each.routing.top_k, expert_bytes(each.mlps[0], conversion, device.sizes))
        for layer in layout.layers
        if (each := layer.experts)
    ]
    placement = Placement(
        tier=tier,
        experts=sum(count for count, _, _ in routed),
        expert_bytes=total,
        fast_bytes=fast,
        slow_bytes=tier.slow_bytes(total, fast),
        row_bytes=[top_k * size for _, top_k, size in routed],
    )
    largest = max((count * size, size) for count, _, size in routed)
    return placement, tier.passing_bytes(*largest)


def _draft_depth(
    config: SpeculativeConfig, layout: ModelLayout, drafter: DrafterLayout | None
) -> int:
    asked = config.num_speculative_tokens
    if config.method == "none":
        return 0
    if not drafter or config.adaptive:
        usual = _RECURRENT_COPY_DEPTH if layout.is_recurrent else _COPY_DEPTH
        return usual if asked is None else asked
    if (asked or 0) > (most := drafter.block_size - 1):
        raise OptionError(
            f"this drafter's block gives at most {most} tokens, "
            f"so num_speculative_tokens cannot be fixed at {asked}"
        )
    return asked or most


def _cache_type(options: EngineOptions, layout: ModelLayout, sizes: MemoryModel) -> CacheType:
    """A checkpoint with scales for its cache is meant to have one of 8 bits."""
    if (asked := options.kv_cache_dtype) != "auto":
        return "fp8" if asked == "fp8_e4m3" else asked
    return "int8" if layout.has_cache_scales and sizes.FAST_8_BIT_CACHE else "bfloat16"


def _layer_pages(
    layout: ModelLayout,
    drafter: DrafterLayout | None,
    dtype: CacheType,
    sizes: MemoryModel,
    ranks: int,
) -> list[tuple[CacheGroup, int]]:
    """Each layer's group, and the bytes of one of its pages. Rank 0 has all of the drafter."""
    mixers = [(layer.mixer, ranks) for layer in layout.layers]
    mixers += [(layer.mixer, 1) for layer in drafter.layers] if drafter else []
    return [
        (
            each.cache_group,
            each.cached_heads // n * each.head_page_bytes(sizes, CACHE_DTYPES[dtype]),
        )
        for each, n in mixers
    ]


def round_shape(
    options: EngineOptions,
    layout: ModelLayout,
    drafter: DrafterLayout | None,
    conversion: Conversion,
    rows: int,
) -> RoundShape:
    layers = [*layout.layers, *(drafter.layers if drafter else ())]
    return RoundShape(
        hidden=layout.hidden_size,
        vocab_size=layout.vocab_size,
        layers=[layer_shape(layer, conversion) for layer in layers],
        tapped=drafter.kept_width if drafter else 0,
        draft_vocab_size=drafter.head.shape[0] if drafter and drafter.head else 0,
        rows=rows,
        logit_rows=options.max_num_seqs + MAX_DRAFT_ROWS,
        requests=options.max_num_seqs,
        w4a4=options.w4a4,
    )


def _cache(
    options: EngineOptions, device: Description, demand: CacheDemand, budget: int
) -> CachePlan:
    least = demand.least_bytes
    if options.kv_cache_memory_bytes or budget < least:
        return demand.plan(max(budget, least), take_all=True)
    wanted = device.cache_share(options, device.memory, budget, least)
    if not options.enable_prefix_caching:
        wanted = min(wanted, options.max_num_seqs * least)
    roomy = demand.plan(budget, take_all=False)
    return demand.plan(wanted, take_all=True) if wanted > roomy.nbytes else roomy
