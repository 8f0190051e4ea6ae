"""How much of its memory the host lets a GPU address. It imports no Triton."""

from contextlib import suppress

from leadout.backends.cuda.memory import SLAB_BYTES
from leadout.backends.transfers import pinned_bytes
from leadout.errors import HostMemoryError


def pinnable_bytes(wanted: int) -> int:
    """Up to `wanted`. PyTorch keeps the slabs, so a slow tier then gets them at no further cost."""
    slabs, total = [], 0
    with suppress(HostMemoryError):
        while total < wanted:
            slabs.append(pinned_bytes(min(wanted - total, SLAB_BYTES)))
            total += len(slabs[-1])
    return total
