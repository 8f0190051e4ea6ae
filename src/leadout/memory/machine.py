"""How much memory a device has, and how much of it can still be had."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch


@dataclass(frozen=True)
class DeviceMemory:
    total_bytes: int
    # It includes the page cache, which "free" memory does not.
    available_bytes: int


def device_memory(device: torch.device) -> DeviceMemory:
    if device.type == "cuda":
        available, total = torch.cuda.mem_get_info(device)
        return DeviceMemory(total, available)
    host = psutil.virtual_memory()
    return within_container(DeviceMemory(host.total, host.available), Path("/sys/fs/cgroup"))


def within_container(host: DeviceMemory, cgroup: Path) -> DeviceMemory:
    try:
        limit = int((cgroup / "memory.max").read_text())
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        held = int(usage["anon"]) + int(usage["shmem"])
    except (OSError, ValueError, KeyError):  # no container, or no limit
        return host
    return DeviceMemory(min(host.total_bytes, limit), min(host.available_bytes, limit - held))


def gibibytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
