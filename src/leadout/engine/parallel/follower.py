"""The process of a rank other than 0. It holds its shard of the layers, and nothing else."""

import json
import logging
import os
import queue
import socket
import sys
import threading
import time
from dataclasses import replace
from typing import NoReturn

import torch

from leadout.checkpoints.source import fetch_weights
from leadout.engine.allocation import Allocation, write_table
from leadout.engine.options import EngineOptions
from leadout.engine.parallel.group import Group, join_store
from leadout.engine.parallel.identity import identity, rank_backend
from leadout.engine.parallel.link import Link, Message
from leadout.engine.parallel.processes import Assignment
from leadout.engine.resolve import resolve
from leadout.errors import GPU_MEMORY_REMEDY, LeadoutError, OptionError, is_out_of_gpu_memory
from leadout.memory.machine import device_memory
from leadout.models.batch import BatchBuffer, Segment
from leadout.models.decoder import bind_layers
from leadout.models.shard import Shard
from leadout.speculation.config import SpeculativeConfig

log = logging.getLogger("leadout.rank")


def main() -> NoReturn:
    assignment = Assignment(**json.loads(sys.stdin.readline()))
    prefix = f"%(asctime)s %(levelname)s Rank {assignment.rank}: %(message)s"
    logging.basicConfig(format=prefix, datefmt="%H:%M:%S")
    log.setLevel(logging.INFO)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    link = None
    try:
        link = _connect(assignment)
        with torch.inference_mode():
            _follow(assignment, link)
    except Exception as error:
        reason = str(error) if isinstance(error, LeadoutError) else repr(error)
        reason = GPU_MEMORY_REMEDY if is_out_of_gpu_memory(error) else reason
        if link:
            link.send({"failed": reason})
        _fail(reason)


def _connect(assignment: Assignment) -> Link:
    """Machines may be started in any order."""
    host, port = assignment.master_addr, assignment.master_port
    waiting = False
    while True:
        try:
            link = Link(socket.create_connection((host, port), timeout=5))
        except (socket.gaierror, UnicodeError):
            raise OptionError(f"cannot resolve --master-addr {host!r}") from None
        except OSError as error:
            if not waiting:
                log.info("Waiting for rank 0 at %s:%d (%s)", host, port, error.strerror or error)
            waiting = True
            time.sleep(0.5)
        else:
            link.greet(assignment.rank)
            return link


def _follow(assignment: Assignment, link: Link) -> NoReturn:
    inbox = queue.SimpleQueue[Message]()
    link.listen(
        lambda message: os._exit(0) if "stop" in message else inbox.put(message),
        lambda loss: _fail(f"rank 0 {loss}"),
    )
    backend = rank_backend(assignment)
    plain = SpeculativeConfig.parse({"method": "none"})
    resolved = resolve(
        EngineOptions(model=assignment.model, revision=assignment.revision, speculative=plain)
    )
    memory = device_memory(backend.device, assignment.local_ranks)
    link.send(
        {
            "identity": identity(assignment, backend, resolved),
            "memory": [memory.total_bytes, memory.available_bytes],
        }
    )

    orders = inbox.get()
    allocation = Allocation.from_json(orders["allocation"])
    shape = allocation.max_round_rows, resolved.layout.embedding.shape[1]
    group = Group(
        join_store(assignment.master_addr, orders["store_port"]),
        rank=assignment.rank,
        ranks=assignment.ranks,
        address=link.own_address,
        device=backend.device,
        shape=shape,
    )
    fetch_weights(resolved.source)
    keep_room = allocation.make_room(resolved.layout)
    shard = Shard(assignment.rank, assignment.ranks, group.summed)
    binder = replace(allocation.binder(backend), shard=shard, on_read=keep_room)
    layers = binder.chain(bind_layers(resolved.layout, binder))
    buffer = BatchBuffer(allocation.max_round_rows, backend.device)
    stream = torch.empty(shape, device=backend.device)
    log.info("Ready on the %s", backend.description)
    link.send({"ready": True})

    while True:
        step = inbox.get()
        for window, slot, first, pages in step["tables"]:
            write_table(binder, window, slot, first, pages)
        batch = buffer.fill([Segment(slot, at, [0] * rows, 0) for slot, at, rows in step["spans"]])
        hidden = stream[: len(batch.tokens)]
        group.share(hidden)
        layers(hidden, batch.spans)


def _exit_with_parent() -> NoReturn:
    sys.stdin.read()
    os._exit(0)


def _fail(reason: str) -> NoReturn:
    """The main thread may be inside a collective, which no exception would interrupt."""
    log.error("%s", reason)
    os._exit(1)


if __name__ == "__main__":
    main()
