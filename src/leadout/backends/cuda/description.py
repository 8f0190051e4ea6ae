"""The cuda back end, as the loader sees it. It imports no Triton."""

from contextlib import suppress

import torch

from leadout.backends.cuda import memory as sizes
from leadout.backends.cuda.requirements import head_fault
from leadout.backends.description import Description, Needs, SlowTier, host_cache_share
from leadout.backends.device_memory import DeviceMemory, gibibytes
from leadout.backends.transfers import pinned_bytes
from leadout.config.engine import EngineOptions
from leadout.errors import HostMemoryError

_FREE_SHARE = 32


def describe(memory: DeviceMemory) -> Description:
    host = SlowTier(
        name="host",
        fast_place="on the GPU",
        slow_place="in the host's memory",
        chunks=(8192, 4096, 2048, 512),
        slow_bytes=sizes.slow_bytes,
        passing_bytes=lambda layer, expert: (
            sizes.STAGING_BUFFERS * sizes.staging_bytes(layer, expert)
        ),
        probe=_probe,
    )
    return Description(
        name="cuda",
        memory=memory,
        sizes=sizes,
        slow_tier="this GPU shares the host's memory" if memory.is_hosts else host,
        why_not=_why_not,
        cache_share=host_cache_share if memory.is_hosts else _cache_share,
        needs_free_pages=memory.kind == "unified",
        other_build=None if torch.version.cuda else "cuda",
    )


def _why_not(options: EngineOptions, needs: Needs) -> str | None:
    if needs.has_uneven_experts:
        return "the experts of a layer have several formats"
    return next(filter(None, map(head_fault, needs.head_dims)), None)


def _cache_share(
    options: EngineOptions, memory: DeviceMemory, budget: int, context_bytes: int
) -> int:
    """The workspaces are estimates, so some memory stays free even on a shared card."""
    free_bytes = memory.available_bytes - memory.usable_bytes(options.memory_ceiling)
    return budget - max(memory.total_bytes // _FREE_SHARE - free_bytes, 0)


def pinnable_bytes(wanted: int) -> int:
    """Up to `wanted`. PyTorch keeps the slabs, so a slow tier then gets them at no further cost."""
    slabs: list[torch.Tensor] = []
    with suppress(HostMemoryError):
        while (left := wanted - sum(map(len, slabs))) > 0:
            slabs.append(pinned_bytes(min(left, sizes.SLAB_BYTES)))
    return sum(map(len, slabs))


def _probe(wanted: int) -> tuple[int, str]:
    """No interface tells how much a host pins."""
    pinned = pinnable_bytes(wanted)
    return pinned, (
        f"the routed experts need {gibibytes(wanted)} of pinned memory, but this host pins only "
        f"{gibibytes(pinned)}. WSL2 has such a limit, and Linux itself has none; use a smaller "
        "checkpoint, --quantization nvfp4 if its experts are unquantised, or --backend cpu"
    )
