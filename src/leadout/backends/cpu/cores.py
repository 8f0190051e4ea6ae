"""How many threads to run.

Every phase of a round waits for its slowest task, so an efficiency core or a second thread on one
core costs more than it gives.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from leadout.backends.cgroups import cpu_quota, system_text

# Performance cores of one chip differ a little in top speed; efficiency cores differ far more.
_SAME_CLASS = 0.85
_FAST_ON_A_MAC = ("Super", "Performance")


def default_threads() -> int:
    if sys.platform == "linux":
        return performance_cores(os.sched_getaffinity(0), Path("/"))
    if sys.platform == "darwin":
        query = ["/usr/sbin/sysctl", "hw"]
        listing = subprocess.run(query, capture_output=True, text=True, check=False).stdout
        if cores := fast_mac_cores(listing):
            return cores
    return os.cpu_count() or 1


def fast_mac_cores(listing: str) -> int:
    """From the output of `sysctl hw`. An M5 Max has 6 "Super" cores, and 12 "Performance" ones."""
    names = dict(re.findall(r"^hw\.perflevel(\d+)\.name: (.*)$", listing, re.MULTILINE))
    counts = re.findall(r"^hw\.perflevel(\d+)\.physicalcpu: (\d+)$", listing, re.MULTILINE)
    return sum(
        int(count) for level, count in counts if level == "0" or names.get(level) in _FAST_ON_A_MAC
    )


def performance_cores(allowed: Iterable[int], root: Path) -> int:
    """The fastest class of physical cores among `allowed`, within the cgroups' quota."""
    speeds: dict[str, int] = {}
    for cpu in allowed:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        core = system_text(folder / "topology/thread_siblings_list") or str(cpu)
        capacity = system_text(folder / "cpu_capacity") or "1"
        frequency = system_text(folder / "cpufreq/cpuinfo_max_freq") or "1"
        speeds[core] = int(capacity) * int(frequency)
    cores = sum(speed >= _SAME_CLASS * max(speeds.values()) for speed in speeds.values())
    return min(cores, cpu_quota(root) or cores)
