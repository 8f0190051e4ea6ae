"""A program that takes one real agent through a conversation with a scripted model.

`test_agents.py` starts it in a network namespace, which a running process cannot enter and leave.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx

from support.scripted import ScriptedEngine, serving
from tests.clients.agent_conversation import PAGE_TOKENS, Conversation
from tests.clients.agents import AGENTS, CONTEXT_TOKENS, Agent, Invocation, Step

PATIENCE_SECONDS = 300


class Relay(BaseHTTPRequestHandler):
    """Stands between agent and server, to see each request before the model's reply is chosen."""

    server: "RelayServer"

    def relay(self) -> None:
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        url = self.server.target.join(self.path)
        request = httpx.Request(self.command, url, headers=self.headers.items(), content=content)
        response = self.server.answer(request)
        self.send_response_only(response.status_code)
        for name, value in response.headers.multi_items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.content)

    do_GET = do_HEAD = do_POST = relay


class RelayServer(HTTPServer):
    """Takes one request at a time, so that each gets the reply that was scripted for it."""

    answer: Callable[[httpx.Request], httpx.Response]

    def __init__(self, target: httpx.URL) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        self.target = target
        self.url = f"http://127.0.0.1:{self.server_port}"

    @contextmanager
    def answering(self, answer: Callable[[httpx.Request], httpx.Response]) -> Iterator[None]:
        self.answer = answer
        threading.Thread(target=self.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()


def converse(agent: Agent, conversation: Conversation, scratch: Path) -> None:
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(agent.home),
        "TMPDIR": str(scratch),
        **agent.configure(),
    }

    def run(invocation: Invocation) -> subprocess.CompletedProcess[str]:
        # Unlike subprocess's own timeout, this one also ends the agent's children.
        limit = "timeout", "--kill-after=5", str(PATIENCE_SECONDS)
        return subprocess.run(
            [*limit, agent.program, *invocation.arguments],
            input=invocation.stdin,
            cwd=agent.project,
            env=environment,
            capture_output=True,
            text=True,
        )

    def ask(invocation: Invocation, steps: list[Step], answer: str, *, compact: bool) -> bool:
        conversation.plan([*steps, Step("next user turn", answer)], after_compaction=compact)
        result = run(invocation)
        if result.returncode or answer not in result.stdout:
            conversation.faults.append(
                f"{agent.program} should have said {answer!r}, but ended with status "
                f"{result.returncode}:\n{result.stdout[-500:]}\n{result.stderr[-500:]}"
            )
            return False
        return True

    def tool_steps() -> list[Step]:
        look = Step("image from a tool", agent.image_call(), brings_image=True)
        return [look, *agent.special_tool_steps()]

    print(run(Invocation(["--version"])).stdout.strip())
    print("request status  tokens reusable  what it brings")
    if not ask(agent.start_with_image("Look."), tool_steps(), "It is black.", compact=False):
        return
    if ask(agent.resume("Read it all."), tool_steps(), "All read.", compact=True):
        ask(agent.resume("Thank you."), [], "You are welcome.", compact=False)


def check(name: str, template: str, root: Path) -> Conversation:
    folders = [root / part for part in ("model", "home", "project", "scratch", "requests")]
    for folder in folders:
        folder.mkdir()
    model, home, project, scratch, requests = folders
    engine = ScriptedEngine(model, template, max_model_len=CONTEXT_TOKENS, page_tokens=PAGE_TOKENS)
    with serving(engine) as server, RelayServer(server.base_url) as relay:
        agent = AGENTS[name](relay.url, home, project)
        conversation = Conversation(agent, engine, server, requests)
        with relay.answering(conversation.answer):
            converse(agent, conversation, scratch)
    return conversation


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    conversation = check(name, sys.stdin.read(), folder)
    outcome = {"faults": conversation.faults, "shares": conversation.judged_shares}
    (folder / "outcome.json").write_text(json.dumps(outcome))
