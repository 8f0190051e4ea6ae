"""Rank 0's side: gathering the other ranks, and having them repeat each forward pass."""

import logging
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from leadout.backends.batch import Batch, BatchBuffer, Segment
from leadout.backends.device_memory import DeviceMemory
from leadout.backends.interface import Block
from leadout.backends.paging import CacheGroup
from leadout.config.engine import EngineOptions
from leadout.distributed.group import Group, host_store
from leadout.distributed.link import Link, Message
from leadout.distributed.orders import Orders
from leadout.distributed.processes import RankProcesses
from leadout.engine.interface import Engine, EngineInfo, EngineStats, Listener, Request, Update
from leadout.errors import LeadoutError, OptionError
from leadout.models.shard import Shard

log = logging.getLogger(__name__)


class Team:
    """The other ranks. Once one has failed, `check` and every pass raise `LeadoutError`."""

    def __init__(
        self, options: EngineOptions, start: Callable[[EngineOptions], RankProcesses]
    ) -> None:
        """Starts this machine's ranks, and waits until all have connected."""
        self.failure: str | None = None
        self._ranks = options.tensor_parallel_size
        self.followers = self._ranks - 1
        self._links: dict[int, Link] = {}
        self._inbox = queue.SimpleQueue[tuple[int, Message]]()
        self._group: Group | None = None
        self._failing = threading.Lock()
        self._tables: list[tuple[CacheGroup, int, int, list[int]]] = []
        self._spans: list[tuple[int, int, int]] = []
        alone = options.nnodes == 1
        address = ("127.0.0.1", 0) if alone else (options.master_addr, options.master_port)
        with _listen(*address) as listener:
            self._host, port = listener.getsockname()[:2]
            if not alone:
                log.info("Waiting for the other machines at %s:%d", self._host, port)
            self._processes = start(replace(options, master_addr=self._host, master_port=port))
            try:
                self._admit(listener)
            except BaseException as error:
                self.close(error)
                raise

    def least_memory(self, own: DeviceMemory, identity: Mapping[str, object]) -> DeviceMemory:
        """Also checks that the ranks are alike."""
        for rank, report in self._hear_all().items():
            check_identity(identity, report["identity"], rank)
            total, available = report["memory"]
            own = replace(
                own,
                total_bytes=min(own.total_bytes, total),
                available_bytes=min(own.available_bytes, available),
            )
        return own

    def begin(self, orders: Orders, device: torch.device, shape: tuple[int, int]) -> Shard:
        """Have the others load their shards, and return rank 0's. `shape` is the largest pass's."""
        self.check()
        listener = _listen(self._host, 0)
        port = listener.getsockname()[1]
        store = host_store(listener)
        self.tell_all({**orders.to_message(), "store_port": port})

        def connect() -> None:
            try:
                self._group = Group(
                    store, rank=0, ranks=self._ranks, address=self._host, device=device, shape=shape
                )
            except Exception as error:
                self._fail(f"the ranks cannot connect ({error}); allow all ports between them")

        # Nothing interrupts it if a rank dies meanwhile, so it is left behind on its thread.
        connecting = threading.Thread(target=connect, daemon=True)
        connecting.start()
        while connecting.is_alive() and not self.failure:
            connecting.join(0.2)
        self.check()
        group = self._group
        assert group
        return Shard(0, self._ranks, group.summed, partial(self._lead, group))

    def await_ready(self) -> list[str]:
        """What each of the others' cached pages depend on, in the order of their ranks."""
        return [report["ready"] for _, report in sorted(self._hear_all().items())]

    def tell_all(self, message: Message) -> None:
        for link in self._links.values():
            link.send(message)

    def news(self) -> Iterator[tuple[int, Message]]:
        """What the others have sent since it was last asked. A lost rank's message is empty."""
        with suppress(queue.Empty):
            while True:
                yield self._inbox.get_nowait()

    def note_table(self, group: CacheGroup, slot: int, first: int, pages: Sequence[int]) -> None:
        self._tables.append((group, slot, first, list(pages)))

    def note_segments(self, segments: Sequence[Segment]) -> None:
        self._spans = [(each.slot, each.first_position, len(each.tokens)) for each in segments]

    def check(self) -> None:
        if self.failure:
            raise LeadoutError(self.failure)

    def close(self, error: BaseException | None = None) -> None:
        reason = self.failure or (error and (str(error) or "it was interrupted"))
        for rank, link in self._links.items():
            # This machine's ranks would only repeat the error on the same screen.
            quiet = not reason or rank in self._processes
            link.send({"stop": True} if quiet else {"failed": reason})
            link.close()
        self._processes.close()
        if self._group:
            self._group.abort()

    def _admit(self, listener: socket.socket) -> None:
        listener.settimeout(0.2)
        while len(self._links) < self.followers:
            self.check()
            self._processes.check()
            try:
                link = Link(listener.accept()[0])
            except TimeoutError:
                continue
            if (rank := link.read_greeting()) is None:
                link.close()
            elif rank in self._links or not 0 < rank < self._ranks:
                link.send({"failed": f"it has no place for another rank {rank}; check --node-rank"})
                link.close()
            else:
                self._links[rank] = link
                link.listen(partial(self._receive, rank), partial(self._lose, rank))

    def _lead(self, group: Group, layers: Block) -> Block:
        def run(hidden: Tensor, spans: Tensor) -> Tensor:
            self.check()
            try:
                self.tell_all({"tables": self._tables, "spans": self._spans})
                self._tables = []
                group.share(hidden)
                return cast(Tensor, layers(hidden, spans))
            except Exception as error:
                # The ranks are out of step for good. If one died, its link will name it.
                with suppress(queue.Empty):
                    self._inbox.get(timeout=1)
                self._fail(f"a pass over the ranks failed: {error!r}")
                raise LeadoutError(self.failure) from None

        return run

    def _hear_all(self) -> dict[int, Message]:
        heard: dict[int, Message] = {}
        while len(heard) < len(self._links):
            rank, heard[rank] = self._inbox.get()
            self.check()
        return heard

    def _receive(self, rank: int, message: Message) -> None:
        self._inbox.put((rank, message))

    def _lose(self, rank: int, loss: str) -> None:
        self._fail(f"rank {rank} {loss}")
        self._inbox.put((rank, {}))

    def _fail(self, reason: str) -> None:
        with self._failing:
            if self.failure:
                return
            self.failure = reason
        log.error("Stopping, because %s", reason)
        if self._group:
            self._group.abort()


class SharedBatchBuffer(BatchBuffer):
    """The target's buffer, whose batches the other ranks must repeat."""

    def __init__(self, max_rows: int, device: torch.device, team: Team) -> None:
        super().__init__(max_rows, device)
        self._team = team

    def fill(self, segments: Sequence[Segment]) -> Batch:
        self._team.note_segments(segments)
        return super().fill(segments)


class TeamEngine:
    """An `Engine` that dies with any of its ranks, even while it is idle."""

    def __init__(self, engine: Engine, team: Team) -> None:
        self._engine = engine
        self._team = team

    @property
    def info(self) -> EngineInfo:
        return self._engine.info

    @property
    def alive(self) -> bool:
        return self._engine.alive and not self._team.failure

    def submit(self, request: Request, listener: Listener) -> Callable[[], None]:
        self._team.check()
        failed = False

        def listen(update: Update | LeadoutError) -> None:
            # On a GPU a pass that has lost a rank still ends, with wrong logits.
            nonlocal failed
            if not failed:
                failure = self._team.failure
                failed = failure is not None
                listener(LeadoutError(failure) if failure else update)

        return self._engine.submit(request, listen)

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def close(self) -> None:
        self._engine.close()
        self._team.close()


def check_identity(own: Mapping[str, object], other: Mapping[str, object], rank: int) -> None:
    for name, value in own.items():
        # A folder has no commit, and may still be a copy of one.
        if None not in (value, other.get(name)) and other[name] != value:
            raise OptionError(
                f"{name} is {other[name]} on rank {rank} and {value} on rank 0; "
                "give every machine the same installation, model and flags"
            )


def _listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda entry: entry[0])
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise OptionError(
            f"cannot listen for ranks on port {port} of {host}: {error}; on machine 0, "
            "--master-addr must be an address of its own and --master-port must be free"
        ) from None
