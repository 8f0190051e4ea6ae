"""`leadout serve` in a process of its own, with a client."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from support.servers import server


@contextmanager
def serving(model, flags):
    with (
        tempfile.TemporaryDirectory() as scratch,
        server(model, flags, Path(scratch, "server.log")) as (url, process),
        httpx.Client(base_url=url, timeout=None, trust_env=False) as client,
    ):
        yield client, process
