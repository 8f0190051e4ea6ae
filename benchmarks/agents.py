"""Run real coding agents against the server, with a scripted model behind it.

Each agent on the PATH gets an empty home folder, a cleared environment and a network of loopback
alone. It must get through an attached image, an image from a tool, its late and custom tools, and a
compaction, and then use those tools again. It fails on any 4xx or 5xx, and unless every turn but
the first after the compaction begins with 95% of the previous prompt, counted in whole pages.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx

from agents_clients import AGENTS, CONTEXT_TOKENS, Agent, Invocation, Step
from agents_conversation import PAGE_TOKENS, Conversation
from support.chat_models import TAGGED
from support.scripted import ScriptedEngine, serving

PATIENCE_SECONDS = 300
UNSHARE = ("unshare", "--map-root-user", "--net")
LOOPBACK_UP = ("ip", "link", "set", "lo", "up")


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


def check(name: str, template: str, keep: Path | None) -> Conversation:
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, part) for part in ("model", "home", "project", "scratch")]
        for folder in folders:
            folder.mkdir()
        model, home, project, scratch = folders
        engine = ScriptedEngine(
            model, template, max_model_len=CONTEXT_TOKENS, page_tokens=PAGE_TOKENS
        )
        with serving(engine) as server, RelayServer(server.base_url) as relay:
            agent = AGENTS[name](relay.url, home, project)
            conversation = Conversation(agent, engine, server, keep and keep / name)
            with relay.answering(conversation.answer):
                converse(agent, conversation, scratch)
    return conversation


def restart_in_network_namespace() -> None:
    if missing := [program for program in ("unshare", "ip") if not shutil.which(program)]:
        raise SystemExit(f"{missing[0]} is not on the PATH; install util-linux and iproute2")
    if subprocess.run([*UNSHARE, *LOOPBACK_UP]).returncode:
        raise SystemExit("cannot make a network namespace; allow user namespaces, or run as root")
    os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, "-u", *sys.argv, "--in-namespace"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("agents", nargs="*", help=f"some of {', '.join(AGENTS)}; all by default")
    parser.add_argument("--chat-template", type=Path, help="a template with Laguna's markup")
    parser.add_argument("--keep", type=Path, help="a folder for each request, prompt and response")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.agents or list(AGENTS)
    for name in names:
        if name not in AGENTS:
            parser.error(f"{name} is not one of {', '.join(AGENTS)}")
        if not shutil.which(AGENTS[name].program):
            parser.error(f"{AGENTS[name].program} is not on the PATH; see docs/clients.md")
    if options.chat_template and not options.chat_template.is_file():
        parser.error(f"{options.chat_template} is not a file")
    if not options.in_namespace:
        restart_in_network_namespace()
    subprocess.run(LOOPBACK_UP, check=True)
    template = options.chat_template.read_text() if options.chat_template else TAGGED
    failed = False
    for name in names:
        print(f"\n{name}: ", end="")
        conversation = check(name, template, options.keep)
        for fault in conversation.faults:
            print(f"FAULT: {fault}")
        if conversation.faults:
            failed = True
        else:
            shares = conversation.judged_shares
            print(f"passed: {len(shares)} turns judged, the lowest share {min(shares):.2%}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
