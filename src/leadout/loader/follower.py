"""The process of a rank other than 0. It holds its shard of the layers, and nothing else."""

import logging
import sys
from dataclasses import replace
from typing import NoReturn

import torch

from leadout.backends.device_memory import device_memory
from leadout.backends.select import describe, rank_backend
from leadout.config.engine import EngineOptions
from leadout.distributed.follower import Follower, exit_with_parent, fail
from leadout.distributed.orders import options_from_json
from leadout.errors import GPU_MEMORY_REMEDY, LeadoutError, is_out_of_gpu_memory
from leadout.loader.binding import make_binder
from leadout.loader.disk_cache import DiskCacheBuilder, open_folder
from leadout.loader.estimate import estimate
from leadout.loader.machine import Machine
from leadout.loader.ranks import identity
from leadout.loader.resolve import resolve
from leadout.models.decoder import bind_layers
from leadout.models.shard import Shard

log = logging.getLogger("leadout.rank")


def main() -> NoReturn:
    rank, options = int(sys.argv[1]), options_from_json(sys.stdin.readline())
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s Rank {rank}: %(message)s", datefmt="%H:%M:%S"
    )
    log.setLevel(logging.INFO)
    exit_with_parent()
    follower = None
    try:
        follower = Follower(options, rank)
        with torch.inference_mode():
            _load_and_follow(options, rank, follower)
    except Exception as error:
        reason = str(error) if isinstance(error, LeadoutError) else repr(error)
        reason = GPU_MEMORY_REMEDY if is_out_of_gpu_memory(error) else reason
        if follower:
            follower.report_failure(reason)
        fail(reason)


def _load_and_follow(options: EngineOptions, rank: int, follower: Follower) -> NoReturn:
    """Its own machine's `options` name the model and the device. Rank 0 decides the rest."""
    backend, files = rank_backend(options, rank), resolve(options)
    memory = device_memory(backend.device, options.local_ranks)
    orders = follower.introduce(identity(options, backend, files), memory)
    machine = Machine(describe(orders.options.backend, memory), process_bytes=0)
    plan = estimate(orders.options, files, machine)
    group = follower.join(backend.device, (plan.round_shape.rows, plan.round_shape.hidden))
    files.source.fetch_weights()
    shard = Shard(rank, options.tensor_parallel_size, group.summed)
    binder = replace(make_binder(plan, orders.cache, backend, lambda *_: None), shard=shard)
    folder = open_folder(orders.options)
    if disk := DiskCacheBuilder(folder, plan, backend) if folder else None:
        binder = replace(binder, on_mixer=disk.add)
    layers = binder.chain(bind_layers(files.layout, binder))
    log.info("Ready on the %s", backend.description)
    follower.report_ready(disk.identity if disk else "")
    tier = disk.tier(follower.await_identities(), rank) if disk else None
    follower.repeat_passes(group, binder, layers, plan.round_shape, tier)


if __name__ == "__main__":
    main()
