"""Agents' conversations on Leadout and on peers' llama-server programs, from one GGUF file.

Each side is a server of its own, and they take each turn one after the other. All get the same
tokens, as `leadout bench agent --as-text` sends them. A peer writes as many tokens as the recorded
reply has, and the time in which it then reads that reply is not counted.
"""

import asyncio
import itertools
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx

from benchmarks.tables import count, print_table, processor
from benchmarks.timing import in_turns, paired
from leadout.tools.bench import agent, conversations
from leadout.tools.bench.client import Client
from leadout.tools.bench.discovery import discover
from leadout.tools.bench.endpoint import Endpoint
from leadout.tools.bench.report import terminal
from leadout.tools.bench.report.agent import section
from leadout.tools.bench.results import AgentResult
from leadout.tools.bench.session import Session, nonce
from support.servers import server

DRAFTING = "Leadout drafting"
OURS = {"Leadout plain": ["--speculative-config.method=none"], DRAFTING: []}
# llama.cpp repacks by default.
PEERS = {
    "ik_llama.cpp": "--run-time-repack -fa on -ctk q8_0 -ctv q8_0",
    "llama.cpp": "-fa on",
}


@contextmanager
def peer(command, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [*command, "--host", "127.0.0.1", "--port", port]
    with (
        log.open("w") as sink,
        subprocess.Popen(list(map(str, command)), stdout=sink, stderr=sink) as process,
    ):
        try:
            while True:
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health", trust_env=False).is_success:
                        break
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def start(stack, options, logs):
    """Each side's URL."""
    urls, threads, context = {}, options.threads, options.context
    for name, own in OURS.items():
        flags = [f"--threads={threads}", f"--max-model-len={context}", *own]
        flags += ["--kv-cache-dtype=int8", "--dense-precision=checkpoint"]
        urls[name], _ = stack.enter_context(server(options.gguf, flags, logs / f"{name}.log"))
    for name in PEERS:
        if program := getattr(options, name):
            command = [program, "-m", options.gguf, "-t", threads, "-tb", threads, "-c", context]
            command += ["-np", 1, "--jinja", *getattr(options, f"{name} flags").split()]
            urls[name] = stack.enter_context(peer(command, logs / f"{name}.log"))
    return urls


async def connect(name, url, asked, path):
    client = Client(Endpoint.parse(url), 1800)
    created = datetime.now(UTC).isoformat(timespec="seconds")
    info = await discover(client, None)
    result = AgentResult(created=created, label=name, server=info, options=asdict(asked))
    progress = SimpleNamespace(advance=lambda line: print(f"{name}: {line}", flush=True))
    return Session(client, result, path, progress, {})


def ratio_rows(samples):
    """Each side's time over each of ours, so that above 1 ours is faster."""
    for ours, other in itertools.product(OURS, samples):
        if other in (ours, DRAFTING):
            continue
        mine, theirs = agent.row(samples[ours]), agent.row(samples[other])
        times = ([sample.turn_ms for sample in samples[side]] for side in (other, ours))
        rates = ("prefill_tokens_per_second", "decode_tokens_per_second")
        yield (
            ours,
            other,
            f"{theirs.total_seconds / mine.total_seconds:.2f}",
            paired(*times)[2],
            *(f"{getattr(mine, rate) / getattr(theirs, rate):.2f}" for rate in rates),
        )


def main(parser, words):
    parser.add_argument("gguf", type=Path)
    parser.add_argument("files", type=Path, nargs="+", help="as for `leadout bench agent`")
    for name, flags in PEERS.items():
        flag = "--" + name.removesuffix(".cpp").replace("_", "-")
        parser.add_argument(flag, dest=name, type=Path, metavar="PROGRAM", help="its llama-server")
        parser.add_argument(
            f"{flag}-flags",
            dest=f"{name} flags",
            default=flags,
            help=f"default: {flags}",
            metavar="FLAGS",
        )
    parser.add_argument("--threads", type=count, default=2)
    parser.add_argument("--context", type=count, default=32768)
    parser.add_argument("--turns", type=count, help="the most of each conversation")
    parser.add_argument("--work-folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args(words)
    recorded = conversations.read_all(options.files)
    folder = options.work_folder / f"agent-{datetime.now():%Y%m%d-%H%M%S}"
    folder.mkdir(parents=True)
    asked = agent.AgentOptions(turns=options.turns, as_text=True)
    with ExitStack() as stack:
        run = stack.enter_context(asyncio.Runner()).run
        results, sides, shared = {}, [], nonce()
        for name, url in start(stack, options, folder).items():
            session = run(connect(name, url, asked, folder / f"{name}.json"))
            stack.callback(lambda client=session.client: run(client.close()))
            replay = agent.Replay(session, asked)
            scripts = run(replay.prepare(recorded, shared))
            results[name] = session.result
            sides.append((session, replay, [turn for script in scripts for turn in script]))

        def play(replay, turns, index):
            if (sample := run(replay.play(turns[index]))).error:
                raise SystemExit(sample.error)

        count_of_turns = min(len(turns) for _, _, turns in sides)
        in_turns([partial(play, *side[1:]) for side in sides], range(count_of_turns))
        for session, _, _ in sides:
            session.result.complete = True
            session.save()
    print(f"\n{processor()}, {options.threads} threads. The results and logs are in {folder}.")
    terminal.show([section(results, dict.fromkeys(results, 0))])
    print_table(
        "How many times as fast",
        ["Side", "Against", "All turns", "A turn (middle half)", "Prefill", "Decode"],
        ratio_rows({name: result.samples for name, result in results.items()}),
    )
