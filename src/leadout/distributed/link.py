"""Messages between rank 0 and another rank, and noticing that the other side is gone.

Collectives cannot do this job: an idle rank would time out in one, and NCCL waits for a dead rank
for minutes.
"""

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

Message = dict[str, Any]

SILENCE_SECONDS = 20
_HEARTBEAT_SECONDS = 2
# The page tables of many long prompts may change in one round.
_MAX_MESSAGE_BYTES = 2**26
_MAX_GREETING_BYTES = 256
_GREETING_SECONDS = 5


class Link:
    """Lines of JSON. An empty line is a heartbeat, and `failed` says why its sender gives up."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(SILENCE_SECONDS)
        # The address by which the other side can reach this one.
        self.own_address: str = connection.getsockname()[0]
        self._connection = connection
        self._lines: BinaryIO = connection.makefile("rb")
        self._sending = threading.Lock()
        self._closed = threading.Event()

    def read_greeting(self) -> int | None:
        """The rank that has connected, or `None` for anything else, such as a port scan."""
        self._connection.settimeout(_GREETING_SECONDS)
        try:
            rank = json.loads(self._lines.readline(_MAX_GREETING_BYTES))["leadout_rank"]
        except (OSError, ValueError, KeyError, TypeError):
            rank = None
        self._connection.settimeout(SILENCE_SECONDS)
        return rank if type(rank) is int else None

    def greet(self, rank: int) -> None:
        self.send({"leadout_rank": rank})

    def listen(self, on_message: Callable[[Message], None], on_loss: Callable[[str], None]) -> None:
        """Both are called on the link's own thread. `on_loss` gets a phrase, and ends the link."""
        threading.Thread(target=self._beat, name="leadout-heartbeat", daemon=True).start()
        arguments = on_message, on_loss
        threading.Thread(
            target=self._read, args=arguments, name="leadout-link", daemon=True
        ).start()

    def send(self, message: Message) -> None:
        """A failure to send shows as the loss of the link."""
        self._write(json.dumps(message).encode())

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._connection.close()

    def _write(self, line: bytes) -> None:
        with self._sending, suppress(OSError):
            self._connection.sendall(line + b"\n")

    def _beat(self) -> None:
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            self._write(b"")

    def _read(self, on_message: Callable[[Message], None], on_loss: Callable[[str], None]) -> None:
        loss = "is gone: its process ended, or the connection to it broke"
        try:
            while (line := self._lines.readline(_MAX_MESSAGE_BYTES)).endswith(b"\n"):
                if line == b"\n":
                    continue
                if "failed" in (message := dict(json.loads(line))):
                    loss = f"failed: {message['failed']}"
                    break
                on_message(message)
        except TimeoutError:
            loss = f"has been silent for {SILENCE_SECONDS} seconds; check its machine and network"
        except OSError:
            pass
        except (ValueError, TypeError):
            loss = "does not speak Leadout's protocol; check --master-addr and --master-port"
        if not self._closed.is_set():
            on_loss(loss)
