"""The processes of one machine's ranks."""

import json
import logging
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from leadout.engine.options import EngineOptions
from leadout.errors import LeadoutError

log = logging.getLogger(__name__)

_EXIT_SECONDS = 3


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What a rank takes from its own machine's command line. Rank 0 decides the rest."""

    model: str
    revision: str | None
    backend: str
    threads: int | None
    w4a4: bool
    enforce_eager: bool
    rank: int
    ranks: int
    local_ranks: int
    master_addr: str
    master_port: int

    @classmethod
    def of(cls, options: EngineOptions, rank: int, master: tuple[str, int]) -> "Assignment":
        return cls(
            model=options.model,
            revision=options.revision,
            backend=options.backend,
            threads=options.threads,
            w4a4=options.activation_precision == "nvfp4",
            enforce_eager=options.enforce_eager,
            rank=rank,
            ranks=options.tensor_parallel_size,
            local_ranks=options.tensor_parallel_size // options.nnodes,
            master_addr=master[0],
            master_port=master[1],
        )


class RankProcesses:
    def __init__(self, assignments: Iterable[Assignment]) -> None:
        self._processes = {each.rank: _start(each) for each in assignments}

    def __contains__(self, rank: int) -> bool:
        return rank in self._processes

    def check(self) -> bool:
        """Whether any still runs. Raises `LeadoutError` once one has failed."""
        statuses = {rank: process.poll() for rank, process in self._processes.items()}
        for rank, status in statuses.items():
            if status:
                how = f"was killed by signal {-status}" if status < 0 else "stopped with an error"
                raise LeadoutError(f"rank {rank} {how}")
        return None in statuses.values()

    def close(self) -> None:
        for process in self._processes.values():
            assert process.stdin
            process.stdin.close()
        for process in self._processes.values():
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def run_node(options: EngineOptions) -> None:
    """Run the ranks of a machine other than the first, until rank 0 stops."""
    count = options.tensor_parallel_size // options.nnodes
    ranks = range(options.node_rank * count, (options.node_rank + 1) * count)
    master = options.master_addr, options.master_port
    log.info("Joining machine 0 at %s:%d. Its options decide, and it takes the requests.", *master)
    processes = RankProcesses(Assignment.of(options, rank, master) for rank in ranks)
    try:
        while processes.check():
            time.sleep(0.2)
    finally:
        processes.close()


def _start(assignment: Assignment) -> subprocess.Popen[bytes]:
    """The rank exits when its standard input closes, so it cannot outlive this process."""
    process = subprocess.Popen(
        # -P keeps files in the working directory from being imported.
        [sys.executable, "-P", "-m", "leadout.engine.parallel.follower"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
        # Ctrl-C must reach the server alone, which needs its ranks while it drains.
        start_new_session=True,
    )
    assert process.stdin
    process.stdin.write(json.dumps(asdict(assignment)).encode() + b"\n")
    return process
