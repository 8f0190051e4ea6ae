"""A request as an iterator, for callers without an event loop."""

import queue
from collections.abc import Generator

from leadout.engine.interface import Engine, Request, Update
from leadout.errors import LeadoutError


def updates(engine: Engine, request: Request) -> Generator[Update, None, None]:
    """Closing the iterator cancels the request."""
    inbox = queue.SimpleQueue[Update | LeadoutError]()
    cancel = engine.submit(request, inbox.put)
    try:
        while True:
            update = inbox.get()
            if isinstance(update, LeadoutError):
                raise update
            yield update
            if update.finish:
                return
    finally:
        cancel()
