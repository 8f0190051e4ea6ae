"""The memory that this installation of PyTorch takes, which differs twofold between its builds.

A new process measures it, since this one may also hold other models and its user's data. The figure
is kept on disk, so that each later plan gets the same one, and at once.
"""

import functools
import hashlib
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import torch

from leadout.checkpoints.staging import staged
from leadout.user_cache import user_cache

_FOLDER = "leadout-pytorch"
_STEP_BYTES = 16 * 2**20
_TIMEOUT_SECONDS = 120
# Only Linux tells which pages are those of files.
_PROBE = """
import sys
sys.path[:] = sys.argv[1:]
import psutil, torch
memory = psutil.Process().memory_info()
print()
print(memory.rss, memory.rss - getattr(memory, "shared", 0))
"""


class PytorchSize(NamedTuple):
    """With the interpreter."""

    resident_bytes: int
    # Without the pages of libraries, which the system counts as available.
    private_bytes: int


# Measured on Linux, for releases 2.13 and 2.14.
CPU_BUILD = PytorchSize(224 * 2**20, 160 * 2**20)
CUDA_BUILD = PytorchSize(512 * 2**20, 288 * 2**20)


@functools.cache
def installed_size() -> PytorchSize:
    build = repr((sys.version, torch.__file__, torch.__version__, _PROBE))
    name = hashlib.sha256(build.encode()).hexdigest()[:16]
    with suppress(OSError, RuntimeError, ValueError):  # a user without a home is a RuntimeError
        return _parse(user_cache(_FOLDER).joinpath(name).read_bytes())
    try:
        line = _measure()
        size = _parse(line)
    except (OSError, ValueError, subprocess.SubprocessError):  # as where Python is embedded
        return CUDA_BUILD if torch.version.cuda or torch.version.hip else CPU_BUILD
    with suppress(OSError, RuntimeError):  # each start then measures
        path = user_cache(_FOLDER) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with staged(path) as (file, publish):
            file.write(line)
            file.flush()
            publish()
    return size


def _measure() -> bytes:
    done = subprocess.run(
        [sys.executable or "", "-c", _PROBE, *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=_TIMEOUT_SECONDS,
    )
    return done.stdout.strip().rpartition(b"\n")[2]


def _parse(line: bytes) -> PytorchSize:
    resident, private = (-(-int(word) // _STEP_BYTES) * _STEP_BYTES for word in line.split())
    if not 0 < private <= resident:
        raise ValueError("these are not the sizes of a process")
    return PytorchSize(resident, private)
