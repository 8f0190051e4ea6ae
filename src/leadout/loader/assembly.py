"""Putting an engine together from a plan whose weights are on disk."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from leadout.backends.batch import BatchBuffer, Segment
from leadout.backends.interface import Backend, Span
from leadout.backends.paging import PAGE_TOKENS, CacheGroup
from leadout.cache.disk.folder import PageFolder
from leadout.cache.experts import ExpertCache
from leadout.cache.lease import Lease
from leadout.cache.manager import KvCache, Prefix
from leadout.cache.tier import Tier
from leadout.config.speculative import SpeculativeConfig
from leadout.distributed.disk import TeamTier
from leadout.distributed.leader import SharedBatchBuffer, Team
from leadout.distributed.orders import Orders
from leadout.engine.core import EngineCore
from leadout.engine.interface import Engine, EngineInfo, EngineStats
from leadout.engine.rounds import RoundRunner, load_of
from leadout.engine.scheduler import Scheduler
from leadout.loader.binding import Progress, make_binder, offload_experts
from leadout.loader.disk_cache import DiskCacheBuilder
from leadout.loader.plan import MAX_DRAFT_ROWS, Plan
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder
from leadout.models.features import Features
from leadout.models.layout import ModelLayout
from leadout.models.shard import Shard
from leadout.speculation.cost import CostModel, Mixture
from leadout.speculation.drafters.binding import bind_drafter
from leadout.speculation.drafters.interface import Drafter
from leadout.speculation.drafters.ngram import CopyDrafter
from leadout.speculation.fingerprint import matches
from leadout.speculation.health import Health
from leadout.speculation.planner import LEAST_COPY_CHANCE, Planner
from leadout.speculation.policy import FixedDepth, Policy

log = logging.getLogger(__name__)

# Binds a decoder with taps of the caller's own, for rounds of up to so many rows.
Tapped = Callable[[ModelLayout, Binder, int], Decoder]

_WARM_UP_ROWS = (1, 2, 4, 8, 1)
# With experts on disk, each further row would add a third of a second to the start.
_WARM_UP_ROWS_FROM_DISK = (1, 2, 1)


def assemble(
    plan: Plan,
    backend: Backend,
    folder: PageFolder | None,
    progress: Progress | None,
    tapped: Tapped | None,
    team: Team | None,
) -> Engine:
    files, options, rows = plan.files, plan.options, plan.demand.max_round_rows

    def on_progress(read_bytes: int, stored_bytes: int) -> None:
        if team:
            team.check()
        if progress:
            progress(read_bytes, stored_bytes)

    def write_tables(group: CacheGroup, slot: int, first: int, pages: Sequence[int]) -> None:
        binder.caches[group].assign(slot, first, pages)
        if team:
            team.note_table(group, slot, first, pages)

    binder = make_binder(plan, plan.cache, backend, on_progress)
    if disk := DiskCacheBuilder(folder, plan, backend) if folder else None:
        binder = replace(binder, on_mixer=disk.add)
    tier: Tier | None = None
    if team:
        shape = rows, files.layout.hidden_size
        shard = team.begin(Orders(options, plan.cache), backend.device, shape)
        buffer = SharedBatchBuffer(rows, backend.device, team)
        runner, drafters = _bind(plan, replace(binder, shard=shard), buffer, tapped)
        identities = team.await_ready()
        if disk:
            team.tell_all({"identities": (identities := [disk.identity, *identities])})
            tier = TeamTier(disk.tier(identities), team)
    else:
        runner, drafters = _bind(plan, binder, BatchBuffer(rows, backend.device), tapped)
        tier = disk.tier([disk.identity]) if disk else None
    cache = KvCache(
        plan.cache, write_tables, keep_prefixes=options.enable_prefix_caching, disk=tier
    )
    _warm_up(runner, cache, plan)
    backend.bind_workspace(plan.round_shape)
    stats = EngineStats()
    info = EngineInfo(
        folder=files.source.folder,
        model_type=files.layout.model_type,
        tokenizer=files.tokenizer,
        generation_config=files.generation_config,
        max_model_len=plan.max_model_len,
        kv_cache_dtype=plan.kv_cache_dtype,
        page_tokens=PAGE_TOKENS,
        cache_pages=plan.cache.tokens // PAGE_TOKENS,
        max_running=plan.cache.max_running,
        drafters=[drafter.source for drafter in drafters],
        max_draft_tokens=plan.max_draft_tokens,
        has_disk_cache=tier is not None,
        slow_tier=plan.placement.tier.name if plan.placement else None,
        memory_plan={**plan.fixed_parts, "cache": plan.cache.nbytes},
    )
    return EngineCore(
        info,
        runner,
        Scheduler(cache, stats, plan.demand.max_draft_tokens),
        stats,
        vocab_size=files.layout.vocab_size,
        end_tokens=files.end_tokens,
        prefill_rows=plan.prefill_rows,
        max_queued=options.max_queued_requests,
        may_interrupt=team is None,  # the other ranks would wait for the rest of the pass
    )


def _bind(
    plan: Plan,
    binder: Binder,
    buffer: BatchBuffer,
    tapped: Tapped | None,
) -> tuple[RoundRunner, list[Drafter]]:
    backend, speculative = binder.backend, plan.options.speculative
    layout, rows = plan.drafter.layout if plan.drafter else None, plan.demand.max_round_rows
    features = Features(layout, binder, rows) if layout else None
    tiers = offload_experts(plan, plan.placement, binder) if plan.placement else None
    if tapped:
        assert not features
        decoder = tapped(plan.files.layout, binder, rows)
    else:
        reduced = bool(layout and layout.has_reduced_head(plan.files.layout.vocab_size))
        taps = features.taps if features else ()
        decoder = Decoder(plan.files.layout, binder, taps, looks_up_head=reduced)
    drafter = None
    if layout and features:
        drafter = bind_drafter(
            layout,
            # Rank 0 holds the whole drafter, which is too small to repay its collectives.
            replace(binder, conversion=plan.drafter_conversion, shard=Shard()),
            decoder,
            features,
            max_rows=rows if plan.machine.device.drafts_in_one_pass else MAX_DRAFT_ROWS,
            config=speculative,
        )
    policy, drafters = _policy(plan, drafter)
    runner = RoundRunner(
        backend=backend,
        decoder=decoder,
        drafter=drafter,
        policy=policy,
        copier=next((each for each in drafters if isinstance(each, CopyDrafter)), None),
        buffer=buffer,
        max_draft_rows=MAX_DRAFT_ROWS,
        experts=ExpertCache(tiers) if tiers else None,
    )
    return runner, drafters


def _policy(plan: Plan, model: Drafter | None) -> tuple[Policy | None, list[Drafter]]:
    config, depth = plan.options.speculative, plan.max_draft_tokens
    for name in ("min_confidence", "quantization", "revision", "draft_vocab_size"):
        if not model and getattr(config, name) != getattr(SpeculativeConfig, name):
            log.warning("The speculative setting %s has no effect without a draft model.", name)
    if model and config.draft_vocab_size and plan.files.drafter and plan.files.drafter.layout.head:
        log.warning(
            "The speculative setting draft_vocab_size has no effect: "
            "this draft model has a head of its own."
        )
    if not depth:
        log.info("Speculation: off")
        return None, []
    copier = CopyDrafter(
        LEAST_COPY_CHANCE if config.adaptive else 0.0, plan.files.layout.vocab_size
    )
    drafter_config = plan.drafter.source.config().values if plan.drafter else {}
    health = Health(fingerprint_matches=matches(drafter_config, plan.files.layout))
    if not config.adaptive:
        log.info(
            "Speculation: %s, at a fixed depth of %d (less beyond %d requests at once)",
            (model or copier).source,
            depth,
            MAX_DRAFT_ROWS // depth,
        )
        return FixedDepth(model or copier, depth, health), [model or copier]
    drafters: list[Drafter] = [model, copier] if model else [copier]
    sources = " and ".join(drafter.source for drafter in drafters)
    log.info("Speculation: %s, up to %d tokens, planned each round", sources, depth)
    planner = Planner(copier, model, depth, CostModel(_mixture(plan.files.layout)), health=health)
    return planner, drafters


def _mixture(layout: ModelLayout) -> Mixture | None:
    routed = [layer.experts for layer in layout.layers if layer.experts]
    return Mixture(len(routed), len(routed[0].mlps), routed[0].routing.top_k) if routed else None


def _warm_up(runner: RoundRunner, cache: KvCache, plan: Plan) -> None:
    """The first request should find graphs captured, and be planned from measured costs."""
    from_disk = plan.placement and plan.placement.tier.folder
    timed_rows = _WARM_UP_ROWS_FROM_DISK if from_disk else _WARM_UP_ROWS
    count = min(max(timed_rows), plan.max_model_len)
    tokens = random.Random(0).choices(range(plan.files.layout.vocab_size), k=count)
    lease = Lease([*tokens, 0], (), reuse=False)
    if not (cache.open(lease, Prefix()) and cache.reserve(lease, count)):
        raise AssertionError("an empty cache holds one request")
    with torch.inference_mode():
        runner.forward([Segment(lease.slot, 0, tokens, count)])  # touches the buffers
        if runner.drafter:
            runner.drafter.settle([(lease, Span(0, count, 0, lease.slot))])
            runner.drafter.warm_up(Segment(lease.slot, 0, tokens, count))
        runner.backend.wait()
        runner.place_experts(count)
        for rows in (min(rows, count) for rows in timed_rows):
            if not (policy := runner.policy):
                break
            segments = [Segment(lease.slot, 0, tokens[:rows], rows)]
            started, experts = time.perf_counter(), runner.backend.experts_read
            runner.forward(segments)
            runner.backend.wait()
            seconds = time.perf_counter() - started
            read, misses = runner.backend.experts_read - experts, runner.place_experts(rows)
            policy.observe(load_of(segments), seconds, read, misses)
    cache.close(lease)
