"""Reading cores and memory from the system's files."""

from types import SimpleNamespace

import pytest
import torch

from leadout.backends.cpu.cores import fast_mac_cores, performance_cores
from leadout.backends.device_memory import DeviceMemory, device_memory, on_linux
from support.system_files import write_files

GIB = 2**30


@pytest.mark.parametrize(
    ("allowed", "quota", "expected"),
    [(range(10), "max", 3), ([0, 1], "max", 1), ([6, 7, 8], "max", 3), (range(10), 150000, 2)],
)
def test_threads_are_the_fast_physical_cores_that_may_be_used(tmp_path, allowed, quota, expected):
    """Three fast cores of two threads each, one of them a little faster, and four slow ones."""
    for cpu, megahertz in enumerate([5400, 5400, 5100, 5100, 5100, 5100, 4100, 4100, 4100, 4100]):
        siblings = f"{cpu & ~1}-{cpu | 1}" if cpu < 6 else cpu
        files = {"topology/thread_siblings_list": siblings, "cpufreq/cpuinfo_max_freq": megahertz}
        write_files(tmp_path / f"sys/devices/system/cpu/cpu{cpu}", files)
    write_files(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{quota} 100000"})
    assert performance_cores(allowed, tmp_path) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([("Super", 6), ("Performance", 12)], 18),
        ([("Super", 4), ("Efficiency", 6)], 4),
        ([("Super", 2), ("Performance", 4), ("Efficiency", 6)], 6),
        ([("Standard", 8)], 8),
        ([], 0),
    ],
)
def test_a_macs_threads_are_all_but_its_efficiency_cores(levels, expected):
    lines = ["hw.physicalcpu: 99"]
    for level, (name, count) in enumerate(levels):
        values = {"physicalcpu": count, "physicalcpu_max": count, "name": name}
        lines += [f"hw.perflevel{level}.{key}: {value}" for key, value in values.items()]
    assert fast_mac_cores("\n".join(lines)) == expected


def test_a_macs_file_cache_and_purgeable_pages_are_available(monkeypatch):
    """A mock of a Mac of 128 GiB after a download, in the format of Apple's vm_stat.c."""
    gibibytes = {
        "Pages free:": 2,
        "Pages active:": 56,
        "Pages inactive:": 63,
        "Pages speculative:": 1,
        "Pages wired down:": 5,
        "Pages purgeable:": 3,
        '"Translation faults":': 900,
        "Pages purged:": 70,
        "File-backed pages:": 105,
        "Anonymous pages:": 15,
        "Pages occupied by compressor:": 1,
    }
    lines = [f"{name:30} {size * GIB // 16384:16}." for name, size in gibibytes.items()]
    title = "Mach Virtual Memory Statistics: (page size of 16384 bytes)"
    report = SimpleNamespace(stdout="\n".join([title, *lines, ""]))
    host = SimpleNamespace(total=128 * GIB, available=66 * GIB)
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("psutil.virtual_memory", lambda: host)
    monkeypatch.setattr("subprocess.run", lambda *_, **__: report)
    assert device_memory(torch.device("cpu")) == DeviceMemory(128 * GIB, 110 * GIB)
    report.stdout = ""
    assert device_memory(torch.device("cpu")) == DeviceMemory(128 * GIB, 66 * GIB)


@pytest.mark.parametrize(("size", "available"), [(600, 750), (20, 200), (2000, 1000)])
def test_what_zfs_would_give_up_is_available(tmp_path, size, available):
    counters = {"c": 700, "c_min": 50, "c_max": 900, "size": size, "data_size": 7, "l2_size": 9}
    lines = [f"{name:31} {4:<4} {value}" for name, value in counters.items()]
    header = ["6 1 0x01 91 4368 1609989890 154836914265905", f"{'name':31} type data"]
    write_files(tmp_path, {"proc/spl/kstat/zfs/arcstats": "\n".join(header + lines)})
    assert on_linux(DeviceMemory(1000, 200), tmp_path) == DeviceMemory(1000, available)
    write_files(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 150})
    assert on_linux(DeviceMemory(1000, 200), tmp_path) == DeviceMemory(150, 150)
