"""Starting the ranks of tensor parallelism: their processes, their devices and their likeness."""

import logging
import sys
import time

from leadout.backends.cpu.cores import default_threads
from leadout.backends.interface import Backend
from leadout.backends.select import chosen_backend, create_backend
from leadout.config.engine import EngineOptions
from leadout.distributed.processes import RankProcesses
from leadout.loader.page_cache import make_room_for_cuda
from leadout.loader.resolve import ModelFiles
from leadout.version import installed_version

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


def rank_backend(options: EngineOptions, rank: int) -> Backend:
    threads, chosen = options.threads, chosen_backend(options.backend)
    if chosen == "cpu" and options.local_ranks > 1:
        threads = threads or max(default_threads() // options.local_ranks, 1)
    gpu = rank % options.local_ranks
    if chosen != "cpu":
        make_room_for_cuda(gpu)
    return create_backend(
        chosen,
        threads,
        w4a4=options.w4a4,
        enforce_eager=options.enforce_eager,
        gpu=gpu,
    )


def identity(options: EngineOptions, backend: Backend, files: ModelFiles) -> dict[str, object]:
    """By the names under which a difference is reported. Folders may lie at different paths."""
    return {
        "Leadout's version": installed_version(),
        "--tensor-parallel-size": options.tensor_parallel_size,
        "ranks on each machine": options.local_ranks,
        "the kind of device": backend.device.type,
        "W4A4": options.w4a4,
        "--enforce-eager": options.enforce_eager,
        "the model's commit": files.source.commit,
        "the model's type": files.layout.model_type,
        "the model's bytes": files.checkpoint_bytes,
    }
