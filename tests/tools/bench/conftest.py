import asyncio
import functools
import json
from typing import NamedTuple

import httpx
import pytest

from leadout.cli.flags.bench import KEY_VARIABLES
from leadout.cli.main import main
from support.simulated_server import Simulated, VirtualLoop


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def result(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def _own_folder_and_no_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def bench(capsys):
    def run(*words):
        capsys.readouterr()
        outcome = Outcome(main(["bench", *map(str, words)]), *capsys.readouterr())
        assert "This is a bug" not in outcome.err, outcome.err
        return outcome

    return run


@pytest.fixture
def simulated():
    return Simulated()


@pytest.fixture
def server(monkeypatch, simulated):
    """Answers every request of the test, in virtual time. No socket is opened."""
    transport = httpx.MockTransport(simulated.handle)
    monkeypatch.setattr(
        httpx, "AsyncClient", functools.partial(httpx.AsyncClient, transport=transport)
    )
    monkeypatch.setattr(
        asyncio, "Runner", functools.partial(asyncio.Runner, loop_factory=VirtualLoop)
    )
    return simulated
