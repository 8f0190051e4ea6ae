"""Starting the ranks of tensor parallelism: their processes, their devices and their likeness."""

import logging
import sys
import time

from leadout.backends.interface import Backend
from leadout.config.engine import EngineOptions
from leadout.distributed.processes import RankProcesses
from leadout.loader.resolve import ModelFiles
from leadout.version import VERSION, commit

log = logging.getLogger(__name__)


def start_ranks(options: EngineOptions) -> RankProcesses:
    """This machine's, but for rank 0, which is the server itself."""
    first = options.node_rank * options.local_ranks
    # -P keeps files in the working directory from being imported.
    command = [sys.executable, "-P", "-m", "leadout.loader.follower"]
    return RankProcesses(command, options, range(max(first, 1), first + options.local_ranks))


def run_node(options: EngineOptions) -> None:
    """Run the ranks of a machine other than the first, until rank 0 stops."""
    master = options.master_addr, options.master_port
    log.info("Joining machine 0 at %s:%d. Its options decide, and it takes the requests.", *master)
    processes = start_ranks(options)
    try:
        while processes.check():
            time.sleep(0.2)
    finally:
        processes.close()


def identity(options: EngineOptions, backend: Backend, files: ModelFiles) -> dict[str, object]:
    """By the names under which a difference is reported. Folders may lie at different paths."""
    return {
        "Leadout's version": VERSION,
        "Leadout's commit": commit(),
        "--tensor-parallel-size": options.tensor_parallel_size,
        "ranks on each machine": options.local_ranks,
        "the kind of device": backend.device.type,
        "W4A4": options.w4a4,
        "--enforce-eager": options.enforce_eager,
        "the model's commit": files.source.commit,
        "the model's type": files.layout.model_type,
        "the model's bytes": files.checkpoint_bytes,
    }
