"""Frameworks that drop reasoning or rely on stored responses, on their default settings."""

import json
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from support import forced
from support.chat_models import TAGGED, function
from tests.clients import five_turns

PROGRAMS = Path(__file__).parent / "frameworks"
# Each program, with what it needs under `--frameworks` and with its modes.
FRAMEWORKS = {
    "run_langchain.py": ("lib/*/site-packages/langchain_openai", "chat streamed responses"),
    "run_agents_sdk.py": (
        "lib/*/site-packages/agents",
        "chat chat-streamed responses previous previous-streamed",
    ),
    "run_ai_sdk.cjs": (
        "node_modules/@ai-sdk/openai",
        "responses streamed stateless stateless-streamed chat chat-streamed",
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory, pytestconfig):
    template = pytestconfig.getoption("--chat-template")
    folder = tmp_path_factory.mktemp("forced")
    return forced.write_model(folder, template.read_text() if template else TAGGED)


@pytest.mark.clients
@pytest.mark.parametrize(
    ("program", "mode"),
    [(program, mode) for program, (_, modes) in FRAMEWORKS.items() for mode in modes.split()],
)
def test_a_framework_loses_nothing_and_hits_the_cache(program, mode, model, tmp_path, pytestconfig):
    installed = pytestconfig.getoption("--frameworks")
    if not installed or not any(installed.glob(FRAMEWORKS[program][0])):
        pytest.skip("the framework is not installed under --frameworks; see docs/clients.md")
    runner = installed / "bin/python" if program.endswith(".py") else shutil.which("node")
    # With no other variables, nothing switches on a framework's tracing or sets a proxy.
    variables = {"HOME": str(tmp_path), "NODE_PATH": str(installed.resolve() / "node_modules")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([runner, PROGRAMS / program, mode], env=variables, **pipes) as process:

        def client(turn):
            print(json.dumps(turn), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        shares = five_turns.run(client, model, tmp_path)
    print(f"the lowest cached share is {min(shares):.1%}, and {shares[5]:.1%} after the restart")
    assert min(shares) >= 0.95


READ = function("read", path="string", lines="integer")


def post(turn, path, **body):
    return httpx.post(turn["url"] + path, json=body, trust_env=False).raise_for_status().json()


def result_of(call):
    return "{lines} lines of {path}".format(**json.loads(call["arguments"]))


def chat_without_reasoning(turn, history):
    """As LangChain, and as the chat models of the other two."""
    history.append({"role": "user", "content": turn["question"]})
    while True:
        messages = [{"role": "system", "content": turn["system"]}, *history]
        reply = post(turn, "/chat/completions", messages=messages, tools=[{"function": READ}])
        message = reply["choices"][0]["message"]
        history.append({key: message.get(key) for key in ("role", "content", "tool_calls")})
        if "tool_calls" not in message:
            return message["content"]
        [made] = message["tool_calls"]
        result = result_of(made["function"])
        history.append({"role": "tool", "tool_call_id": made["id"], "content": result})


def responses(replay):
    """`replay` gives the state for the next request, from the last one's and its response."""

    def client(turn, state):
        new = {"role": "user", "content": turn["question"]}
        while True:
            body = (state or [{"input": []}])[-1]
            body["input"].append(new)
            tools = [{"type": "function", **READ}]
            response = post(turn, "/responses", instructions=turn["system"], tools=tools, **body)
            state.append(replay(body, response))
            if (last := response["output"][-1])["type"] == "message":
                return last["content"][0]["text"]
            output = result_of(last)
            new = {"type": "function_call_output", "call_id": last["call_id"], "output": output}

    return client


def by_previous_response(body, response):
    """As the Agents SDK."""
    return {"input": [], "previous_response_id": response["id"]}


def by_references(body, response):
    """As the AI SDK, which also puts arguments into the order of its schema."""
    items = [{"type": "item_reference", "id": item["id"]} for item in response["output"]]
    if (last := response["output"][-1])["type"] == "function_call":
        items[-1] = last | {"arguments": json.dumps(json.loads(last["arguments"]), sort_keys=True)}
    return {"input": body["input"] + items}


@pytest.mark.parametrize(
    "client",
    [chat_without_reasoning, responses(by_previous_response), responses(by_references)],
    ids=["chat", "previous", "references"],
)
def test_requests_of_their_shapes_lose_nothing_and_hit_the_cache(client, model, tmp_path):
    state = []
    assert min(five_turns.run(lambda turn: client(turn, state), model, tmp_path)) >= 0.95
