"""`leadout serve` in a process of its own, on a free loopback port."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil


@contextmanager
def server(
    model: Path, flags: Sequence[str], log: Path, launcher: Sequence[str] = ()
) -> Iterator[tuple[str, psutil.Process]]:
    command = [*launcher, sys.executable, "-m", "leadout", "serve", str(model), "--port=0", *flags]
    with (
        log.open("w") as sink,
        psutil.Popen(command, stdout=sink, stderr=subprocess.STDOUT) as process,
    ):
        try:
            while not (ready := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield ready.group(), process
        finally:
            if process.poll() is None:
                process.terminate()


def peak_bytes(process: psutil.Process) -> int:
    """The most resident memory that it has had. Linux only."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
