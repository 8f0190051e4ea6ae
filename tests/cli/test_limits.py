import os
import resource

import pytest

from leadout.cli import limits
from leadout.cli.main import main

COMMAND = ["serve", "some/model", "--dry-run"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((256, resource.RLIM_INFINITY), [(10_240, resource.RLIM_INFINITY)]),
        ((1024, 4096), [(4096, 4096)]),
        ((256, 256), []),
        ((2**20, 2**20), []),
    ],
)
def test_a_command_asks_for_descriptors_enough_for_a_full_queue(monkeypatch, given, expected):
    asked = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: given)
    monkeypatch.setattr(resource, "setrlimit", lambda _, limit: asked.append(limit))
    assert main(COMMAND) == 0 and asked == expected


@pytest.mark.parametrize(
    ("quota", "given", "expected"), [(4, None, "4"), (4, "9", "9"), (None, None, None)]
)
def test_pytorchs_threads_keep_to_a_quota(monkeypatch, quota, given, expected):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": given} if given else {})
    monkeypatch.setattr(limits, "cpu_quota", lambda: quota)
    monkeypatch.setattr(limits, "default_threads", lambda: quota or 64)
    assert main(COMMAND) == 0 and os.environ.get("OMP_NUM_THREADS") == expected
