"""The limits that a container or systemd sets, in either version of Linux's control groups.

A limit on any group that encloses this process holds for it.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Above `memory.high` nothing is killed, but the kernel stalls the group's every allocation.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# The counters of what cannot be reclaimed: two of version 2, and two of version 1.
_HELD = ("anon", "shmem"), ("total_rss", "total_shmem")


def cpu_quota(root: Path = Path("/")) -> int | None:
    """In whole CPUs, rounded up."""
    quotas = []
    for group in _enclosing(root, "cpu"):
        words = system_text(group / "cpu.max").split() or [
            system_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        with suppress(ValueError):  # no limit is "max", or -1
            quota, period = map(int, words)
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def memory_limits(root: Path = Path("/")) -> Iterator[tuple[int, int]]:
    """Each limit in bytes, and how much of it is taken by what cannot be reclaimed."""
    for group in _enclosing(root, "memory"):
        usage = dict(line.split() for line in system_text(group / "memory.stat").splitlines())
        held = max(sum(int(usage.get(name, 0)) for name in names) for names in _HELD)
        for name in _MEMORY_LIMITS:
            if (limit := system_text(group / name)).isdigit():
                yield int(limit), held


def system_text(path: Path) -> str:
    """Empty where this system lacks the file, or hides it."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _enclosing(root: Path, controller: str) -> Iterator[Path]:
    """Some may not exist: a container can have its own group mounted as the topmost."""
    for line in system_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # Version 2 has one tree, and version 1 has one for each controller.
            tree = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (tree / group for group in (own, *own.parents))
