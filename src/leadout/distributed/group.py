"""The collectives of a forward pass: NCCL between GPUs, gloo between CPUs."""

import socket
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed
from torch import Tensor
from torch._C._distributed_c10d import Store, TCPStore, Work

from leadout.backends.interface import Block

# Ranks do equal work, so only a dead one keeps the others waiting this long.
_PATIENCE = timedelta(seconds=60)
_GLANCE = timedelta(seconds=0.5)


def host_store(listener: socket.socket) -> Store:
    """Where the ranks exchange addresses. Left to itself, it would listen on every interface."""
    host, port = listener.getsockname()[:2]
    return TCPStore(
        host,
        port,
        is_master=True,
        timeout=_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_store(host: str, port: int) -> Store:
    return TCPStore(host, port, timeout=_PATIENCE)


class Group:
    """It stands apart from `torch.distributed`'s default group, which a process has only one of."""

    def __init__(
        self,
        store: Store,
        *,
        rank: int,
        ranks: int,
        address: str,
        device: torch.device,
        shape: tuple[int, int],
    ) -> None:
        """`address` is this machine's own, and `shape` that of the largest residual stream."""
        # The stubs lack the collectives of these classes.
        distributed: Any = torch.distributed
        if device.type == "cuda":
            options = distributed.ProcessGroupNCCL.Options()
            self._collectives = distributed.ProcessGroupNCCL(store, rank, ranks, options)
        else:
            # By default gloo takes what the host's name resolves to, which is often loopback.
            options = distributed.ProcessGroupGloo._Options()
            options._devices = [distributed.ProcessGroupGloo.create_device(hostname=address)]
            options._timeout = _PATIENCE
            self._collectives = distributed.ProcessGroupGloo(store, rank, ranks, options)
        self._aborted = False
        self._before = torch.empty(shape, device=device)
        self._parts = [torch.empty(shape, device=device) for _ in range(ranks if ranks > 2 else 0)]
        # NCCL connects on first use, which must not fall inside the capture of a graph.
        self._sum(self._before[:1].zero_())

    def share(self, hidden: Tensor) -> None:
        """Overwrite every rank's rows with rank 0's."""
        self._finish(self._collectives.broadcast(hidden, 0))

    def summed(self, shard: Block) -> Block:
        """The whole block, of which each rank has a shard."""

        def block(hidden: Tensor, spans: Tensor) -> Tensor:
            before = _operand(self._before[: len(hidden)])
            before[:] = _operand(hidden)
            hidden = cast(Tensor, shard(hidden, spans))
            added = _operand(hidden)
            added -= before
            self._sum(hidden)
            added += before
            return hidden

        return block

    def abort(self) -> None:
        """Release a thread that waits for a dead rank."""
        if not self._aborted:
            self._aborted = True
            # NCCL frees its kernels at once, but returns only when the last graph is gone.
            aborting = threading.Thread(target=self._collectives.abort, daemon=True)
            aborting.start()
            aborting.join(1)

    def _finish(self, work: Work) -> None:
        """On a GPU this only orders the streams. Gloo blocks, and ignores an abort."""
        while not self._before.is_cuda and not work.is_completed():
            if self._aborted:
                raise ConnectionAbortedError
            # It raises when the time is up, too. A real failure is raised again below.
            with suppress(RuntimeError):
                work.wait(_GLANCE)
        work.wait()

    def _sum(self, rows: Tensor) -> None:
        if not self._parts:
            self._finish(self._collectives.allreduce(rows))
            return
        # An all-reduce orders a sum by its place in the buffer, so that beyond two terms a row's
        # result would depend on the other rows.
        first, *others = parts = [part[: len(rows)] for part in self._parts]
        self._finish(self._collectives.allgather(parts, rows))
        total = _operand(rows)
        total[:] = _operand(first)
        for part in others:
            total += _operand(part)


def _operand(rows: Tensor) -> Any:
    """On a CPU, PyTorch's operators would wake its threads beside the back end's."""
    return rows if rows.is_cuda else rows.numpy()
