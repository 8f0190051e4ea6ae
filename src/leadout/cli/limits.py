"""Suiting the program's process to the system's limits. The Python API leaves its host's alone."""

import os
import resource
from contextlib import suppress

from leadout.backends.cgroups import cpu_quota
from leadout.backends.cpu.cores import default_threads

# The most that every release of macOS grants, whose hard limit reads as infinite.
_DESCRIPTORS = 10_240


def allow_many_connections() -> None:
    """Each takes a descriptor. A shell gives 256 on macOS and 1,024 on Linux: less than a queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):  # a sandbox may forbid it
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def keep_pytorch_within_quota() -> None:
    """Before PyTorch is imported. It would start a thread for each core, whatever the quota."""
    if cpu_quota():
        os.environ.setdefault("OMP_NUM_THREADS", str(default_threads()))
