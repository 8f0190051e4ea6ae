"""Putting an engine together."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from leadout.backends.interface import PAGE_TOKENS, Backend
from leadout.engine.allocation import Allocation, write_table
from leadout.engine.budget import MAX_DRAFT_ROWS, Fitted, fit
from leadout.engine.cache import KvCache, Lease
from leadout.engine.interface import Engine, EngineInfo, EngineStats
from leadout.engine.loop import RoundLoop
from leadout.engine.options import EngineOptions
from leadout.engine.parallel.identity import identity, rank_backend
from leadout.engine.parallel.leader import SharedBatchBuffer, Team, TeamEngine
from leadout.engine.parallel.processes import Assignment
from leadout.engine.resolve import Resolved, resolve
from leadout.engine.rounds import RoundRunner, load_of
from leadout.engine.scheduler import Scheduler
from leadout.errors import GPU_MEMORY_REMEDY, LeadoutError, OptionError, is_out_of_gpu_memory
from leadout.memory.machine import DeviceMemory, device_memory
from leadout.memory.page_cache import crowds_out
from leadout.models.batch import BatchBuffer, Segment
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder
from leadout.models.dflash import DFlash, Features
from leadout.models.layout import ModelLayout
from leadout.models.precision import matrices
from leadout.models.shard import Shard, check_divisible
from leadout.speculation.config import SpeculativeConfig
from leadout.speculation.copying import CopyDrafter
from leadout.speculation.cost import CostModel, Mixture
from leadout.speculation.dflash import DFlashDrafter
from leadout.speculation.draft import Drafter
from leadout.speculation.fingerprint import mismatch
from leadout.speculation.planner import Planner
from leadout.speculation.policy import FixedDepth, Policy

log = logging.getLogger(__name__)

# Called with the bytes of weights read so far, and their total.
Progress = Callable[[int, int], None]
# Binds a decoder with taps of the caller's own, for rounds of up to so many rows.
Tapped = Callable[[ModelLayout, Binder, int], Decoder]

_WARM_UP_ROWS = (1, 2, 4, 8, 1)


def load_engine(
    options: EngineOptions,
    progress: Progress | None = None,
    tapped: Tapped | None = None,
    resolved: Resolved | None = None,
) -> Engine:
    """A caller that has resolved the options passes that on, so that both see one commit."""
    try:
        return _load(options, progress, tapped, resolved)
    except RuntimeError as error:
        if is_out_of_gpu_memory(error):
            raise LeadoutError(GPU_MEMORY_REMEDY) from error
        raise


def _load(
    options: EngineOptions,
    progress: Progress | None,
    tapped: Tapped | None,
    resolved: Resolved | None,
) -> Engine:
    if options.node_rank:
        raise OptionError("only machine 0 takes requests; start the others with `leadout serve`")
    own = Assignment.of(options, 0, (options.master_addr, options.master_port))
    backend = rank_backend(own)
    resolved = resolved or resolve(options)
    if own.w4a4 and not any(matrix.input_scale for matrix, _ in matrices(resolved.layout)):
        raise OptionError(
            "--activation-precision nvfp4 needs NVFP4 weights with input scales, and this "
            "checkpoint has none; `leadout quantize` can calibrate them"
        )
    log.info("Running on the %s", backend.description)
    memory = device_memory(backend.device, own.local_ranks)
    if own.ranks == 1:
        return _assemble(options, resolved, backend, memory, progress, tapped, None)

    check_divisible(resolved.layout, own.ranks)
    team = Team(options)
    try:
        memory = team.least_memory(memory, identity(own, backend, resolved))
        return TeamEngine(
            _assemble(options, resolved, backend, memory, progress, tapped, team), team
        )
    except BaseException as error:
        team.close(error)
        raise


def _assemble(
    options: EngineOptions,
    resolved: Resolved,
    backend: Backend,
    memory: DeviceMemory,
    progress: Progress | None,
    tapped: Tapped | None,
    team: Team | None,
) -> Engine:
    fitted = fit(options, resolved, memory)
    resolved, max_model_len, plan = fitted.resolved, fitted.max_model_len, fitted.cache
    if (source := resolved.drafter_source) and (
        how := mismatch(source.config().values, resolved.layout)
    ):
        log.warning(
            "%s was trained for other weights: %s. `leadout train-drafter --from` adapts it.",
            source,
            how,
        )
    stored_bytes, read_bytes = resolved.stored_bytes, 0
    unified_bytes = sum(fitted.parts.values()) if memory.kind == "unified" else 0
    evict = crowds_out(memory, stored_bytes, unified_bytes or resolved.loaded_bytes)
    if unified_bytes and not evict:
        unified_bytes += stored_bytes  # they will be cached as they are read
    allocation = Allocation(
        conversion=resolved.conversion,
        w4a4=options.activation_precision == "nvfp4",
        fp8_cache=resolved.fp8_cache,
        pages=plan.pages,
        slots=plan.max_running,
        pages_per_slot=plan.pages_per_slot,
        max_round_rows=fitted.max_round_rows,
        evict=evict,
        unified_bytes=unified_bytes,
    )
    keep_room = allocation.make_room(resolved.layout, resolved.drafter)

    def on_read(size: int) -> None:
        nonlocal read_bytes
        read_bytes += size
        keep_room(size)
        if team:
            team.check()
        if progress:
            progress(read_bytes, stored_bytes)

    def write_tables(window: int | None, slot: int, first: int, pages: Sequence[int]) -> None:
        write_table(binder, window, slot, first, pages)
        if team:
            team.note_table(window, slot, first, pages)

    binder = replace(allocation.binder(backend), on_read=on_read)
    if team:
        shard = team.begin(allocation, backend.device, resolved.layout.embedding.shape[1])
        buffer = SharedBatchBuffer(fitted.max_round_rows, backend.device, team)
        runner, drafters = _bind(options, fitted, replace(binder, shard=shard), buffer, tapped)
        team.await_ready()
    else:
        runner, drafters = _bind(
            options, fitted, binder, BatchBuffer(fitted.max_round_rows, backend.device), tapped
        )
    cache = KvCache(plan, write_tables, keep_prefixes=options.enable_prefix_caching)
    _warm_up(runner, cache, resolved.layout.vocab_size, max_model_len)
    stats = EngineStats()
    info = EngineInfo(
        folder=resolved.source.folder,
        model_type=resolved.layout.model_type,
        tokenizer=resolved.tokenizer,
        generation_config=resolved.generation_config,
        max_model_len=max_model_len,
        kv_cache_dtype="fp8" if resolved.fp8_cache else "bfloat16",
        page_tokens=PAGE_TOKENS,
        cache_pages=plan.pages.get(None, max(plan.pages.values())),
        max_running=plan.max_running,
        drafters=[drafter.source for drafter in drafters],
        max_draft_tokens=resolved.max_draft_tokens,
        memory_plan=fitted.parts,
    )
    return RoundLoop(
        info,
        runner,
        Scheduler(cache, stats, resolved.draft_reach),
        stats,
        vocab_size=resolved.layout.vocab_size,
        end_tokens=resolved.end_tokens,
        prefill_rows=fitted.prefill_rows,
        max_queued=options.max_queued_requests,
    )


def _bind(
    options: EngineOptions,
    fitted: Fitted,
    binder: Binder,
    buffer: BatchBuffer,
    tapped: Tapped | None,
) -> tuple[RoundRunner, list[Drafter]]:
    resolved = fitted.resolved
    backend, layout, speculative = binder.backend, resolved.drafter, options.speculative
    features = Features(layout, binder, fitted.max_round_rows) if layout else None
    if tapped:
        assert not features
        decoder = tapped(resolved.layout, binder, fitted.max_round_rows)
    else:
        decoder = Decoder(resolved.layout, binder, features.taps if features else ())
    model = drafter = None
    if layout and features:
        # Rank 0 holds the whole drafter, which is too small to repay its collectives.
        drafter_binder = replace(binder, conversion=resolved.drafter_conversion, shard=Shard())
        model = DFlash(layout, drafter_binder, decoder, features, resolved.layout.vocab_size)
        drafter = DFlashDrafter(model, backend, MAX_DRAFT_ROWS, speculative.min_confidence)
    policy, drafters = _policy(speculative, resolved, drafter)
    runner = RoundRunner(
        backend=backend,
        decoder=decoder,
        drafter=model,
        policy=policy,
        buffer=buffer,
        max_draft_rows=MAX_DRAFT_ROWS,
    )
    return runner, drafters


def _policy(
    config: SpeculativeConfig, resolved: Resolved, model: Drafter | None
) -> tuple[Policy | None, list[Drafter]]:
    depth = resolved.max_draft_tokens
    for name in ("min_confidence", "quantization", "revision"):
        if not model and getattr(config, name) != getattr(SpeculativeConfig, name):
            log.warning("The speculative setting %s has no effect without a DFlash drafter.", name)
    if not depth:
        log.info("Speculation: off")
        return None, []
    copier = CopyDrafter()
    if not config.adaptive:
        log.info(
            "Speculation: %s, at a fixed depth of %d (less beyond %d requests at once)",
            "DFlash" if model else "copying",
            depth,
            MAX_DRAFT_ROWS // depth,
        )
        return FixedDepth(model or copier, depth), [model or copier]
    sources = "DFlash and copying" if model else "copying"
    log.info("Speculation: %s, up to %d tokens, planned each round", sources, depth)
    planner = Planner(copier, model, depth, CostModel(_mixture(resolved.layout)))
    return planner, [model, copier] if model else [copier]


def _mixture(layout: ModelLayout) -> Mixture | None:
    routed = [layer.experts for layer in layout.layers if layer.experts]
    return Mixture(len(routed), len(routed[0].mlps), routed[0].routing.top_k) if routed else None


def _warm_up(runner: RoundRunner, cache: KvCache, vocab_size: int, max_model_len: int) -> None:
    """The first request should find graphs captured, and be planned from measured costs."""
    count = min(max(_WARM_UP_ROWS), max_model_len)
    tokens = random.Random(0).choices(range(vocab_size), k=count)
    lease = Lease(tokens, (), reuse=False)
    if not (cache.open(lease, 0) and cache.reserve(lease, count)):
        raise AssertionError("an empty cache holds one request")
    with torch.inference_mode():
        runner.forward([Segment(lease.slot, 0, tokens, count)])  # touches the buffers
        if runner.drafter:
            runner.drafter(runner.buffer.fill([Segment(lease.slot, 0, tokens, count)]))
        runner.backend.wait()
        for rows in (min(rows, count) for rows in _WARM_UP_ROWS):
            if not (policy := runner.policy):
                break
            segments = [Segment(lease.slot, 0, tokens[:rows], rows)]
            started, experts = time.perf_counter(), runner.backend.experts_read
            runner.forward(segments)
            runner.backend.wait()
            seconds = time.perf_counter() - started
            policy.observe(load_of(segments), seconds, runner.backend.experts_read - experts)
    cache.close(lease)
