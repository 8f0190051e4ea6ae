import shutil

import pytest


@pytest.fixture
def free_disk(monkeypatch, tmp_path):
    """Sets the free bytes of every disk."""
    usage = shutil.disk_usage(tmp_path)
    return lambda free: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=free)
    )
