import pytest

from leadout.backends.device_memory import DeviceMemory, within_container

HOST = DeviceMemory(1000, 900)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/user.slice/leadout.service",
            {
                "user.slice/memory.max": "500",
                "user.slice/memory.stat": "anon 90\nfile 300\nshmem 10",
                "user.slice/leadout.service/memory.max": "max",
            },
        ),
        (
            "5:cpu:/docker/1\n4:memory:/docker/1\n0::/",
            {
                "memory/memory.limit_in_bytes": "500",
                "memory/memory.stat": "rss 1\ntotal_cache 300\ntotal_rss 90\ntotal_shmem 10",
            },
        ),
    ],
)
def test_an_enclosing_limit_counts_in_both_versions_of_cgroups(tmp_path, membership, files):
    assert within_container(HOST, tmp_path, membership) == HOST
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert within_container(HOST, tmp_path, membership) == DeviceMemory(500, 400)
