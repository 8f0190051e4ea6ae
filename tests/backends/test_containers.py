"""Limits of cgroups, in folders laid out as the kernel's."""

import pytest

from leadout.backends.cpu.cores import performance_cores
from leadout.backends.device_memory import DeviceMemory, on_linux
from support.system_files import write_files

HOST = DeviceMemory(1000, 900)
SERVICE = "0::/user.slice/leadout.service"
DOCKER = "6:cpuset:/other\n5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/"
STAT = "anon 90\nfile 300\nshmem 10"


def version_1_quota(group, quota):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 50_000}


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 500, "memory.high": "max", "memory.stat": STAT}),
        ("0::/", {"memory.max": 700, "memory.high": 500, "memory.stat": STAT}),
        (
            SERVICE,
            {
                "user.slice/memory.max": 500,
                "user.slice/memory.stat": STAT,
                "user.slice/leadout.service/memory.max": "max",
            },
        ),
        (
            SERVICE,
            {
                "user.slice/leadout.service/memory.max": "max",
                "user.slice/leadout.service/memory.high": 500,
                "user.slice/leadout.service/memory.stat": STAT,
            },
        ),
        (
            DOCKER,
            {
                "memory/memory.limit_in_bytes": 500,
                "memory/memory.stat": "rss 1\nshmem 2\ntotal_cache 300\ntotal_rss 90\n"
                "total_shmem 10",
            },
        ),
    ],
)
def test_an_enclosing_limit_counts_but_its_page_cache_does_not(tmp_path, membership, files):
    write_files(tmp_path, {"proc/self/cgroup": membership})
    assert on_linux(HOST, tmp_path) == HOST
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert on_linux(HOST, tmp_path) == DeviceMemory(500, 400)


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        (SERVICE, {"user.slice/leadout.service/cpu.max": "400000 100000"}, 4),
        (
            SERVICE,
            {"user.slice/cpu.max": "50000 100000", "user.slice/leadout.service/cpu.max": "8 1"},
            1,
        ),
        (SERVICE, {"user.slice/cpu.max": "max 100000", "system.slice/cpu.max": "1 1"}, 64),
        (DOCKER, version_1_quota("cpu", 200_000), 4),
        (DOCKER, version_1_quota("cpu", -1) | version_1_quota("cpu/docker/1", 175_000), 4),
        (DOCKER, version_1_quota("cpu", -1) | version_1_quota("cpu/other", 50_000), 64),
        (DOCKER, version_1_quota("cpu", 5_000_000), 64),
        ("", {}, 64),
    ],
)
def test_the_tightest_enclosing_quota_bounds_the_threads(tmp_path, membership, files, threads):
    write_files(tmp_path, {"proc/self/cgroup": membership})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert performance_cores(range(64), tmp_path) == threads
