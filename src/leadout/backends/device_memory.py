"""How much memory a device has, and how much of it may be used."""

import gc
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import psutil
import torch

from leadout.backends.cgroups import memory_limits, system_text

# A host that has less than this share left starts to page out its own programs.
_RESERVE_SHARE = 32
_MOST_RESERVE = 4 * 2**30
# As `vm_stat` names them. Its free pages leave out those read ahead, which are file-backed.
_AVAILABLE_ON_A_MAC = ("Pages free", "File-backed pages", "Pages purgeable")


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
    def is_hosts(self) -> bool:
        """Whether the program and the operating system live in it too."""
        return self.kind != "gpu"

    @property
    def reserve_bytes(self) -> int:
        """What is left to the operating system and other programs."""
        return min(self.total_bytes // _RESERVE_SHARE, _MOST_RESERVE) if self.is_hosts else 0

    def usable_bytes(self, utilization: float) -> int:
        share = min(int(utilization * self.total_bytes), self.working_set_bytes or self.total_bytes)
        return max(min(share, self.available_bytes - self.reserve_bytes), 0)

    def idle(self) -> "DeviceMemory":
        return replace(self, available_bytes=max(self.available_bytes, self.total_bytes))

    def ceiling(self, utilization: float) -> str:
        """What sets the amount that may be used."""
        if self.usable_bytes(utilization) == int(utilization * self.total_bytes):
            return f"--gpu-memory-utilization {utilization:g} of {gibibytes(self.total_bytes)}"
        if command := self.working_set_remedy(utilization):
            return f"Metal's working set, which {command} raises"
        reserve = f", less {gibibytes(self.reserve_bytes)} for the host" if self.is_hosts else ""
        return (
            f"{gibibytes(self.available_bytes)} available of {gibibytes(self.total_bytes)}{reserve}"
        )

    def working_set_remedy(self, utilization: float) -> str | None:
        """The command that lifts Metal's limit as far as the others allow, if it is the lowest."""
        unlimited = replace(self, working_set_bytes=None).usable_bytes(utilization)
        if unlimited > self.usable_bytes(utilization):
            return f"`sudo sysctl iogpu.wired_limit_mb={-(-unlimited // 2**20)}`"
        return None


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
    if sys.platform == "darwin":
        return DeviceMemory(host.total, _available_on_a_mac() or host.available)
    return on_linux(DeviceMemory(host.total, host.available))


def _available_on_a_mac() -> int | None:
    """psutil leaves out the file cache's active pages, which a download has just filled."""
    with suppress(OSError, KeyError):  # a sandbox may forbid it
        report = subprocess.run(["/usr/bin/vm_stat"], capture_output=True, text=True, check=False)
        numbers = dict(re.findall(r"(page size|^[\w -]+)(?: of|:) +(\d+)", report.stdout, re.M))
        return int(numbers["page size"]) * sum(int(numbers[name]) for name in _AVAILABLE_ON_A_MAC)
    return None


def on_linux(host: DeviceMemory, root: Path = Path("/")) -> DeviceMemory:
    """The kernel's figures, with the cache that ZFS would give up, and within every cgroup."""
    arc = system_text(root / "proc/spl/kstat/zfs/arcstats")
    sizes = dict(re.findall(r"^(size|c_min) +\d+ +(\d+)$", arc, re.M))
    shrinkable = max(int(sizes.get("size", 0)) - int(sizes.get("c_min", 0)), 0)
    total, available = host.total_bytes, host.available_bytes + shrinkable
    for limit, held in memory_limits(root):
        total, available = min(total, limit), min(available, limit - held)
    return DeviceMemory(total, max(min(available, total), 0))


def gibibytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
