"""Giving a plan's weights and cache to a back end. Every rank does this alike."""

from collections.abc import Callable

import torch

from leadout.backends.interface import Backend
from leadout.backends.offload import ExpertSource, ExpertTiers, Offload
from leadout.backends.page_cache import Sweeper, crowds_out, make_room
from leadout.backends.paging import CACHE_DTYPES, PagedCache
from leadout.cache.sizing import CachePlan
from leadout.loader.identity import experts_identity
from leadout.loader.plan import Placement, Plan
from leadout.models.binding import Binder
from leadout.models.precision import matrices

# Called with the bytes of weights read so far, and their total.
Progress = Callable[[int, int], None]


def offload_experts(plan: Plan, placement: Placement, binder: Binder) -> ExpertTiers:
    source = None
    if folder := placement.tier.folder:
        source = ExpertSource(
            folder=folder,
            checkpoint=plan.files.source.folder,
            identity=experts_identity(plan, binder.backend),
            read=binder.expert_reader(plan.files.layout),
        )
    offload = Offload(
        experts=placement.experts,
        total_bytes=placement.expert_bytes,
        fast_bytes=placement.fast_bytes,
        source=source,
    )
    return binder.offload(plan.files.layout, offload)


def make_binder(plan: Plan, cache: CachePlan, backend: Backend, progress: Progress) -> Binder:
    """`cache` is rank 0's, since all ranks use the same page numbers."""
    layouts = plan.files.layout, plan.drafter.layout if plan.drafter else None
    stored = [matrix for layout in layouts if layout for matrix, _ in matrices(layout)]
    stored_bytes, read_bytes = sum(matrix.nbytes for matrix in stored), 0
    files = {matrix.values.path for matrix in stored}
    needs_room = plan.machine.device.needs_free_pages
    if needs_room:
        held_bytes = sum(plan.fixed_parts.values()) + cache.nbytes
    else:
        held_bytes = plan.fixed_parts["weights"] + plan.fixed_parts.get("drafter", 0)
    evict = bool(plan.placement) or crowds_out(plan.machine.memory, stored_bytes, held_bytes)
    if needs_room:
        # Files that are not evicted fill the page cache again as they are read.
        make_room(held_bytes + (0 if evict else stored_bytes), files)
    keep_room = Sweeper(files if needs_room and evict else ())

    def on_read(size: int) -> None:
        nonlocal read_bytes
        read_bytes += size
        keep_room(size)
        progress(read_bytes, stored_bytes)

    table_shape = cache.max_running, cache.pages_per_slot
    caches = {
        group: PagedCache(
            page_table=torch.zeros(table_shape, dtype=torch.int32, device=backend.device),
            pages=pages,
            dtype=CACHE_DTYPES[plan.kv_cache_dtype],
            draft_rows=cache.draft_rows,
        )
        for group, pages in cache.pages.items()
    }
    return Binder(
        backend=backend,
        caches=caches,
        conversion=plan.conversion,
        w4a4=plan.options.w4a4,
        evict=evict,
        on_read=on_read,
    )
