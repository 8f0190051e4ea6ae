"""Putting an engine together."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from leadout.backends.interface import PAGE_TOKENS, PagedCache
from leadout.backends.select import create_backend
from leadout.engine.budget import MAX_DRAFT_ROWS, Fitted, fit
from leadout.engine.cache import KvCache, Lease
from leadout.engine.interface import Engine, EngineInfo, EngineStats
from leadout.engine.loop import RoundLoop
from leadout.engine.options import EngineOptions
from leadout.engine.resolve import Resolved, resolve
from leadout.engine.rounds import RoundRunner, load_of
from leadout.engine.scheduler import Scheduler
from leadout.memory.machine import device_memory
from leadout.models.batch import BatchBuffer, Segment
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder
from leadout.models.dflash import DFlash, Features
from leadout.models.layout import ModelLayout
from leadout.speculation.config import SpeculativeConfig
from leadout.speculation.copying import CopyDrafter
from leadout.speculation.cost import CostModel, Mixture
from leadout.speculation.dflash import DFlashDrafter
from leadout.speculation.draft import Drafter
from leadout.speculation.planner import Planner
from leadout.speculation.policy import FixedDepth, Policy

log = logging.getLogger(__name__)

_WARM_UP_ROWS = (1, 2, 4, 8, 1)


def load_engine(
    options: EngineOptions, progress: Callable[[int, int], None] | None = None
) -> Engine:
    """`progress` is called with the bytes of weights read so far, and their total."""
    w4a4 = options.activation_precision == "nvfp4"
    backend = create_backend(
        options.backend, options.threads, w4a4=w4a4, enforce_eager=options.enforce_eager
    )
    resolved = resolve(options)
    memory = device_memory(backend.device)
    log.info("Running on the %s", backend.description)
    fitted = fit(options, resolved, memory)
    resolved, max_model_len, plan = fitted.resolved, fitted.max_model_len, fitted.cache

    table_shape = plan.max_running, plan.pages_per_slot
    caches = {
        window: PagedCache(
            page_table=torch.zeros(table_shape, dtype=torch.int32, device=backend.device),
            pages=pages,
            dtype=torch.float8_e4m3fn if resolved.fp8_cache else torch.bfloat16,
        )
        for window, pages in plan.pages.items()
    }

    def write_table(window: int | None, slot: int, first: int, pages: Sequence[int]) -> None:
        entries = torch.tensor(pages, dtype=torch.int32)
        caches[window].page_table[slot, first : first + len(pages)] = entries

    stored_bytes, read_bytes = resolved.stored_bytes, 0

    def on_read(size: int) -> None:
        nonlocal read_bytes
        read_bytes += size
        if progress:
            progress(read_bytes, stored_bytes)

    binder = Binder(
        backend=backend,
        caches=caches,
        conversion=resolved.conversion,
        w4a4=w4a4,
        # Files that fit beside the model stay cached, which makes the next start quick.
        evict=stored_bytes + resolved.loaded_bytes > memory.available_bytes / 2,
        on_read=on_read,
    )
    runner, drafters = _bind(options, fitted, binder)
    cache = KvCache(plan, write_table, keep_prefixes=options.enable_prefix_caching)
    if runner.policy:
        _warm_up(runner, runner.policy, cache, resolved.layout.vocab_size, max_model_len)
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
    options: EngineOptions, fitted: Fitted, binder: Binder
) -> tuple[RoundRunner, list[Drafter]]:
    resolved = fitted.resolved
    backend, layout, speculative = binder.backend, resolved.drafter, options.speculative
    features = Features(layout, binder, fitted.max_round_rows) if layout else None
    decoder = Decoder(resolved.layout, binder, features.taps if features else ())
    model = drafter = None
    if layout and features:
        drafter_binder = replace(binder, conversion=resolved.drafter_conversion)
        model = DFlash(layout, drafter_binder, decoder, features, resolved.layout.vocab_size)
        drafter = DFlashDrafter(model, backend, MAX_DRAFT_ROWS, speculative.min_confidence)
    policy, drafters = _policy(speculative, resolved, drafter)
    runner = RoundRunner(
        backend=backend,
        decoder=decoder,
        drafter=model,
        policy=policy,
        buffer=BatchBuffer(fitted.max_round_rows, backend.device),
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


def _warm_up(
    runner: RoundRunner, policy: Policy, cache: KvCache, vocab_size: int, max_model_len: int
) -> None:
    """Time a few rounds, so that the very first request is planned from measured costs."""
    count = min(max(_WARM_UP_ROWS), max_model_len)
    tokens = random.Random(0).choices(range(vocab_size), k=count)
    lease = Lease(tokens, (), reuse=False)
    if not (cache.open(lease, 0) and cache.reserve(lease, count)):
        raise AssertionError("an empty cache holds one request")
    with torch.inference_mode():
        runner.forward([Segment(lease.slot, 0, tokens, count)])  # touches the buffers
        for rows in (min(rows, count) for rows in _WARM_UP_ROWS):
            segments = [Segment(lease.slot, 0, tokens[:rows], rows)]
            started, experts = time.perf_counter(), runner.backend.experts_read
            logits = runner.forward(segments)
            assert logits is not None
            logits[0, 0].item()  # waits for the device
            seconds = time.perf_counter() - started
            policy.observe(load_of(segments), seconds, runner.backend.experts_read - experts)
    cache.close(lease)
