"""The machine of a local server: its hardware, its free memory and the server's command."""

import asyncio
import platform
import re
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from leadout.errors import LeadoutError
from leadout.tools.bench.endpoint import Endpoint
from leadout.tools.bench.results import Hardware

GIB = 2**30

_POLL_SECONDS = 0.1
# A port that one of these holds leads to another machine.
_TUNNEL = re.compile(r"(auto)?sshd?\b|kubectl|socat|cloudflared|tailscale|frpc")
_ENGINE = re.compile(r"leadout|vllm|llama[-_.]?(server|cpp)|sglang", re.IGNORECASE)


class LocalServer(NamedTuple):
    # Empty if the process cannot be seen, as in a container or under another user.
    words: list[str]


def local_server(endpoint: Endpoint) -> LocalServer | None:
    addresses = {a.address for group in psutil.net_if_addrs().values() for a in group}
    if not (endpoint.is_loopback or endpoint.host in {*addresses, platform.node().lower()}):
        return None
    with suppress(psutil.Error, OSError):
        process = _listener(endpoint.port)
        if process and _TUNNEL.match(process.name()):
            return None
        words = process.cmdline() if process else []
        for at, word in enumerate(words[:3]):
            # From the engine's name on: where its interpreter is installed is nobody's business.
            if _ENGINE.match(name := Path(word).name) and any(words[at + 1 :]):
                lead = ["python", "-m"] if words[at - 1 : at] == ["-m"] else []
                return LocalServer([*lead, name, *words[at + 1 :]])
    return LocalServer([])


def _listener(port: int) -> psutil.Process | None:
    """Process by process, since macOS lets only root list the whole machine's sockets."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            for socket in process.net_connections("tcp"):
                if socket.status == psutil.CONN_LISTEN and socket.laddr.port == port:
                    return process
    return None


def available_bytes() -> int:
    return int(psutil.virtual_memory().available)


async def watch_memory(floor_bytes: int, report: Callable[[int], None]) -> None:
    """Runs until it is cancelled, or available memory falls below the floor."""
    while True:
        report(available := available_bytes())
        if available < floor_bytes:
            raise LeadoutError(
                f"available memory fell to {available / GIB:.2f} GiB, under the floor of "
                f"{floor_bytes / GIB:.2f} GiB; lower the server's --gpu-memory-utilization, or "
                "--memory-floor"
            )
        await asyncio.sleep(_POLL_SECONDS)


def hardware(engine: str | None, flags: Mapping[str, str]) -> Hardware | None:
    """None for GPUs that cannot be named here, or are not all alike. `flags` are the server's."""
    ram_gb, cpu, system = round(psutil.virtual_memory().total / GIB), _cpu(), _system()
    query = ("--query-gpu=name,memory.total", "--format=csv,noheader,nounits")
    gpus = _output("nvidia-smi", *query).splitlines()
    on_cpu = flags.get("backend") in ("cpu", "reference") or "0" in (
        flags.get(name) for name in ("ngl", "gpu-layers", "n-gpu-layers")
    )
    if cpu and cpu.startswith("Apple "):
        family, variant = cpu.split()[1], cpu.removeprefix("Apple ")
        return _unified("Apple", family, variant, ram_gb, system)
    # Of these engines, only Leadout is known to use no GPU but NVIDIA's.
    other_gpus = engine != "leadout" and any(Path("/dev/dri").glob("render*"))
    if on_cpu or not (gpus or other_gpus):
        return Hardware(hw_class="CPU_ONLY", cpu=cpu, ram_gb=ram_gb, os=system)
    if len(set(gpus)) != 1:
        return None
    name, _, mib = (part.strip() for part in gpus[0].rpartition(","))
    if "GB10" in name:  # the system sees 120 GiB or so of its 128
        return _unified("NVIDIA", "GB10", "GB10 Grace Blackwell", 128, system)
    return Hardware(
        hw_class="DISCRETE_GPU",
        gpu_name=name,
        gpu_count=len(gpus),
        vram_gb=round(int(mib) / 1024) if mib.isdigit() else None,
        cpu=cpu,
        ram_gb=ram_gb,
        os=system,
    )


def _unified(vendor: str, family: str, variant: str, memory_gb: int, system: str) -> Hardware:
    return Hardware(
        hw_class="UNIFIED",
        chip_vendor=vendor,
        chip_family=family,
        chip_variant=variant,
        unified_memory_gb=memory_gb,
        os=system,
    )


def _cpu() -> str | None:
    if platform.system() == "Darwin":
        return _output("sysctl", "-n", "machdep.cpu.brand_string") or None
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1].strip()
    return platform.processor() or platform.machine() or None


def _system() -> str:
    with suppress(OSError):
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    if version := platform.mac_ver()[0]:
        return f"macOS {version}"
    return f"{platform.system()} {platform.release()}"


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
