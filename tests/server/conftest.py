"""One server for most tests, with the official SDKs as its clients."""

import anthropic
import openai
import pytest

from support.scripted import ScriptedEngine, serving


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    engine = ScriptedEngine(tmp_path_factory.mktemp("scripted"))
    with serving(engine) as client:
        yield engine, client


@pytest.fixture
def engine(shared_server):
    shared_server[0].reset()
    return shared_server[0]


@pytest.fixture
def http(shared_server, engine):
    return shared_server[1]


@pytest.fixture(scope="session")
def gpt(shared_server):
    url = shared_server[1].base_url.join("/v1")
    with openai.OpenAI(base_url=str(url), api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def claude(shared_server):
    url = shared_server[1].base_url
    with anthropic.Anthropic(base_url=str(url), api_key="unused", max_retries=0) as client:
        yield client
