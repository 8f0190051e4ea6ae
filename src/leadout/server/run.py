"""The server's life: take the port, load the model, serve, drain."""

import asyncio
import errno
import gc
import ipaddress
import logging
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from leadout.chat.template import ChatTemplate
from leadout.engine.interface import Engine
from leadout.errors import LeadoutError, OptionError
from leadout.server.app import create_app
from leadout.server.lobby import Lobby
from leadout.server.paths import Paths
from leadout.server.settings import ServerSettings
from leadout.server.store.shelf import Store

log = logging.getLogger(__name__)

# How long running requests may go on after a signal, before they are ended with an error.
DRAIN_SECONDS = 30
# How long clients then have to read that error.
_FAREWELL_SECONDS = 3
# Above the idle time of common connection pools, so that the client is the side that closes.
_IDLE_CONNECTION_SECONDS = 120


def serve(settings: ServerSettings, load: Callable[[], Engine]) -> None:
    """Serve until SIGINT or SIGTERM. The port is taken first, as `load` may need minutes."""
    if settings.chat_template:
        ChatTemplate.check(settings.chat_template)  # its fault should not wait for the weights
    with bind(settings.host, settings.port) as listener:
        address = ipaddress.ip_address(listener.getsockname()[0])
        if settings.keys:
            log.info("API keys: on (%d)", len(settings.keys))
        elif address.is_loopback:
            log.info("API keys: off, so any program on this machine can use the server")
        else:
            log.warning(
                "API keys: off. Anyone who can reach %s can use this server; set --api-key, or "
                "--host 127.0.0.1",
                settings.host,
            )
        server, port = Server(settings), listener.getsockname()[1]
        # Until the model is loaded, a signal ends the process as it would any other program.
        with (
            server.running_on(listener) as running,
            closing(load()) as engine,
            server.capture_signals(),
            frozen_heap(),
        ):
            server.open(engine)
            host = f"[{address}]" if address.version == 6 else address
            url = f"http://{host}:{port}{settings.root_path}"
            log.info("Serving %s at %s", settings.served_model_names[0], url)
            # A signal that another thread receives is handled only when this one wakes.
            while not running.done():
                wait([running], timeout=0.1)


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Long requests set off full collections, which hold up every stream while they walk the heap.

    Most of it is the objects of libraries and of the model, which are there to stay.
    """
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def bind(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        # A name such as localhost has an address in each family, and all clients try IPv4.
        family, *_, address = min(addresses, key=lambda entry: entry[0])
        listener = socket.create_server(address, family=family)
    except socket.gaierror as error:
        raise OptionError(f"cannot resolve the host {host!r}: {error.strerror}") from None
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise OptionError(
                f"port {port} of {host} is in use; stop what holds it, or choose another --port"
            ) from None
        raise OptionError(f"cannot bind port {port} of {host}: {error}") from None
    # asyncio turns Nagle's algorithm off, which would delay tokens, only for this protocol number.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


class _Http1(H11Protocol):
    """Java's clients offer `Upgrade: h2c` with a request, whose body httptools would then drop."""

    def _unsupported_upgrade_warning(self) -> None:
        """Declining is no fault, and uvicorn's advice is to install a library for WebSockets."""


class Server(uvicorn.Server):
    """Setting `should_exit` drains it, as a signal does."""

    def __init__(self, settings: ServerSettings) -> None:
        self._lobby = Lobby()
        config = uvicorn.Config(
            Paths(self._lobby, settings.root_path),
            http=_Http1,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS + _FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._settings = settings
        self._engine: Engine | None = None
        self._store: Store | None = None
        self._engine_died = False
        self._hurried = False

    @contextmanager
    def running_on(self, listener: socket.socket) -> Iterator[Future[None]]:
        """Serve on another thread, which leaves this one to load the model and take signals."""
        with ThreadPoolExecutor(1, "leadout-http") as thread:
            running = thread.submit(self.run, [listener])
            try:
                yield running
            finally:
                self.should_exit = self._lobby.is_closed = True
        if self._store:
            self._store.close()
        running.result()
        if self._engine_died:
            raise LeadoutError("the engine stopped; the log above has the cause")

    def open(self, engine: Engine) -> None:
        self._store = Store(self._settings)
        self._lobby.app, self._engine = create_app(self._settings, engine, self._store), engine

    async def on_tick(self, counter: int) -> bool:
        self._engine_died = self._engine is not None and not self._engine.alive
        return self._engine_died or await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again afterwards, which would skip the clean-up.
        self._hurried = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._engine and (running := len(self.server_state.tasks)):
            log.info(
                "Waiting up to %d s for running requests (%d); signal again to end them now",
                DRAIN_SECONDS,
                running,
            )
        deadline = asyncio.create_task(self._end_requests_at_deadline())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_requests_at_deadline(self) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + DRAIN_SECONDS
        while loop.time() < deadline and not self._hurried:
            await asyncio.sleep(0.05)
        if self._engine:
            await asyncio.to_thread(self._engine.close)
        await asyncio.sleep(_FAREWELL_SECONDS)
        self.force_exit = True
