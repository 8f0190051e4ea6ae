"""The side of a rank other than 0: joining rank 0, and repeating each of its forward passes."""

import logging
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

import torch

from leadout.backends.batch import BatchBuffer, Segment
from leadout.backends.device_memory import DeviceMemory
from leadout.backends.interface import Block
from leadout.backends.memory import RoundShape
from leadout.backends.paging import CacheGroup
from leadout.cache.disk.tier import DiskTier
from leadout.config.engine import EngineOptions
from leadout.distributed.disk import FollowingTier
from leadout.distributed.group import Group, join_store
from leadout.distributed.link import Link, Message
from leadout.distributed.orders import Orders
from leadout.errors import OptionError
from leadout.models.binding import Binder

log = logging.getLogger("leadout.rank")

_POLL_SECONDS = 0.002


class Follower:
    """The process ends when rank 0 says so, or is lost."""

    def __init__(self, options: EngineOptions, rank: int) -> None:
        self._options = options
        self._rank = rank
        self._store_port = 0
        self._inbox = queue.SimpleQueue[Message]()
        self._link = _connect(options.master_addr, options.master_port)
        self._link.greet(rank)
        self._link.listen(
            lambda message: os._exit(0) if "stop" in message else self._inbox.put(message),
            lambda loss: fail(f"rank 0 {loss}"),
        )

    def introduce(self, identity: Mapping[str, object], memory: DeviceMemory) -> Orders:
        sizes = [memory.total_bytes, memory.available_bytes]
        self._link.send({"identity": identity, "memory": sizes})
        answer = self._inbox.get()
        self._store_port = answer["store_port"]
        return Orders.from_message(answer)

    def join(self, device: torch.device, shape: tuple[int, int]) -> Group:
        return Group(
            join_store(self._options.master_addr, self._store_port),
            rank=self._rank,
            ranks=self._options.tensor_parallel_size,
            address=self._link.own_address,
            device=device,
            shape=shape,
        )

    def report_ready(self, identity: str) -> None:
        """`identity` stands for what its cached pages depend on."""
        self._link.send({"ready": identity})

    def await_identities(self) -> list[str]:
        """Those of all the ranks. They come only if there is a tier on disk."""
        return list(self._inbox.get()["identities"])

    def repeat_passes(
        self,
        group: Group,
        binder: Binder,
        layers: Block,
        shape: RoundShape,
        tier: DiskTier | None,
    ) -> NoReturn:
        buffer = BatchBuffer(shape.rows, binder.backend.device)
        residuals = torch.empty(shape.rows, shape.hidden, device=binder.backend.device)
        disk = FollowingTier(tier, self._link.send) if tier else None
        has_run = False
        while True:
            step = self._next_pass(disk)
            for named, slot, first, pages in step["tables"]:
                binder.caches[CacheGroup(*named)].assign(slot, first, pages)
            segments = [Segment(slot, at, [0] * rows, 0) for slot, at, rows in step["spans"]]
            batch = buffer.fill(segments)
            hidden = residuals[: len(batch.tokens)]
            group.share(hidden)
            layers(hidden, batch.spans)
            if not has_run:
                binder.backend.bind_workspace(shape)
            has_run = True

    def report_failure(self, reason: str) -> None:
        self._link.send({"failed": reason})

    def _next_pass(self, disk: FollowingTier | None) -> Message:
        while disk:
            disk.advance()
            # A pass must start at once, so it is the inbox that is waited on.
            with suppress(queue.Empty):
                order = self._inbox.get(timeout=_POLL_SECONDS if disk.own.is_busy else None)
                if "spans" in order:
                    return order
                disk.obey(order)
        return self._inbox.get()


def exit_with_parent() -> None:
    def watch() -> NoReturn:
        sys.stdin.read()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def fail(reason: str) -> NoReturn:
    """The main thread may be inside a collective, which no exception would interrupt."""
    log.error("%s", reason)
    os._exit(1)


def _connect(host: str, port: int) -> Link:
    """Machines may be started in any order."""
    waiting = False
    while True:
        try:
            return Link(socket.create_connection((host, port), timeout=5))
        except (socket.gaierror, UnicodeError):
            raise OptionError(f"cannot resolve --master-addr {host!r}") from None
        except OSError as error:
            if not waiting:
                log.info("Waiting for rank 0 at %s:%d (%s)", host, port, error.strerror or error)
            waiting = True
            time.sleep(0.5)
