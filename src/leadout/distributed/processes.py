"""The processes of one machine's ranks."""

import subprocess
from collections.abc import Iterable, Sequence

from leadout.config.engine import EngineOptions
from leadout.distributed.orders import options_to_json
from leadout.errors import LeadoutError

_EXIT_SECONDS = 3


class RankProcesses:
    def __init__(
        self, command: Sequence[str], options: EngineOptions, ranks: Iterable[int]
    ) -> None:
        """`command` takes a rank as its argument, and reads the options from its standard input."""
        self._processes = {rank: _start([*command, str(rank)], options) for rank in ranks}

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


def _start(command: Sequence[str], options: EngineOptions) -> subprocess.Popen[bytes]:
    """The rank exits when its standard input closes, so it cannot outlive this process."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
        # Ctrl-C must reach the server alone, which needs its ranks while it drains.
        start_new_session=True,
    )
    assert process.stdin
    process.stdin.write(options_to_json(options).encode() + b"\n")
    return process
