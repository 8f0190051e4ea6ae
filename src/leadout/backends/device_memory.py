"""How much memory a device has, and how much of it may be used."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import psutil
import torch

# A host that has less than this share left starts to page out its own programs.
_RESERVE_SHARE = 32
_MOST_RESERVE = 4 * 2**30
# By version of cgroups: the file of the limit, and the counters of what cannot be reclaimed.
_VERSION_2 = ("memory.max", ("anon", "shmem"))
_VERSION_1 = ("memory.limit_in_bytes", ("total_rss", "total_shmem"))


@dataclass(frozen=True)
class DeviceMemory:
    total_bytes: int
    # It includes the page cache, which "free" memory does not.
    available_bytes: int
    # "unified" is an NVIDIA GPU that uses the host's memory, as in a DGX Spark. "metal" is a Mac's.
    kind: Literal["host", "gpu", "unified", "metal"] = "host"
    # The most that Metal keeps resident.
    working_set_bytes: int | None = None

    @property
    def reserve_bytes(self) -> int:
        """What is left to the operating system and other programs."""
        return 0 if self.kind == "gpu" else min(self.total_bytes // _RESERVE_SHARE, _MOST_RESERVE)

    def usable_bytes(self, utilization: float) -> int:
        share = min(int(utilization * self.total_bytes), self.working_set_bytes or self.total_bytes)
        return max(min(share, self.available_bytes - self.reserve_bytes), 0)


def device_memory(device: torch.device, local_ranks: int = 1) -> DeviceMemory:
    """The ranks on one machine share its memory, unless each has a GPU."""
    if device.type != "cuda":
        host = _host_memory()
        return DeviceMemory(host.total_bytes // local_ranks, host.available_bytes // local_ranks)
    release_gpu_memory()
    if torch.cuda.get_device_properties(device).is_integrated:
        # CUDA would report free memory, which a download or an earlier start leaves near zero.
        return replace(_host_memory(), kind="unified")
    available, total = torch.cuda.mem_get_info(device)
    return DeviceMemory(total, available, "gpu")


def release_gpu_memory() -> None:
    """What PyTorch caches of an earlier model would look like another program's memory."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        gc.collect()
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # the pinned memory; PyTorch 2.11 has no public name for it


def _host_memory() -> DeviceMemory:
    host = psutil.virtual_memory()
    try:
        membership = Path("/proc/self/cgroup").read_text()
    except OSError:
        membership = ""
    return within_container(
        DeviceMemory(host.total, host.available), Path("/sys/fs/cgroup"), membership
    )


def within_container(host: DeviceMemory, root: Path, membership: str = "0::/") -> DeviceMemory:
    """`membership` is the text of /proc/self/cgroup. The tightest enclosing limit holds."""
    for group, (limit_file, counters) in _enclosing_groups(root, membership):
        try:
            limit = int((group / limit_file).read_text())
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            held = sum(int(usage.get(counter, 0)) for counter in counters)
        except (OSError, ValueError):  # hidden from this container, or without a limit
            continue
        host = DeviceMemory(
            min(host.total_bytes, limit), max(min(host.available_bytes, limit - held), 0)
        )
    return host


def _enclosing_groups(
    root: Path, membership: str
) -> Iterator[tuple[Path, tuple[str, tuple[str, ...]]]]:
    for line in membership.splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield root / group, _VERSION_2
            elif "memory" in controllers.split(","):
                yield root / "memory" / group, _VERSION_1


def gibibytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
