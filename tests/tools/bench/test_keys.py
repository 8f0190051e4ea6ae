"""Which key the benchmark sends. The server is simulated, and no socket is opened."""

import pytest

from support.simulated_server import URL

ELSEWHERE = "http://elsewhere.invalid"


@pytest.mark.parametrize("command", ["spec", "speed", "loops"])
@pytest.mark.parametrize(
    ("variable", "value", "words", "sent"),
    [
        ("OPENAI_API_KEY", "a", [URL], None),
        ("OPENAI_API_KEY", "a", [ELSEWHERE], None),
        ("VLLM_API_KEY", "a", [ELSEWHERE], None),
        ("LLAMA_API_KEY", "a", [ELSEWHERE], None),
        ("VLLM_API_KEY", "a,b", [URL], "Bearer a,b"),
        ("LLAMA_API_KEY", "a,b", [URL], "Bearer a"),
        ("VLLM_API_KEY", "a", [ELSEWHERE, "--api-key", "flag"], "Bearer flag"),
    ],
)
def test_a_key_goes_only_to_its_own_server(
    bench, server, monkeypatch, command, variable, value, words, sent
):
    server.key = "another"
    monkeypatch.setenv(variable, value)
    assert "give the server's key with --api-key" in bench(command, *words).err
    assert {request.headers.get("authorization") for request in server.requests} == {sent}
