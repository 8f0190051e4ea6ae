"""Starting each side as a server of its own."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.tables import count
from support.rig import KERNELS
from support.servers import server

PLAIN, DRAFTING = "Leadout plain", "Leadout drafting"
OURS = {PLAIN: ["--speculative-config.method=none"], DRAFTING: []}
# llama.cpp repacks by default.
PEERS = {
    "ik_llama.cpp": "--run-time-repack -fa on -ctk q8_0 -ctv q8_0",
    "llama.cpp": "-fa on",
}


def add_options(parser):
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
    parser.add_argument("--kernels", choices=KERNELS, default=KERNELS[0], help="Leadout's")
    parser.add_argument("--threads", type=count, default=2)


def start(stack, options, gguf, context, logs, ours=tuple(OURS)):
    """Each side's URL."""
    urls, threads = {}, options.threads
    launcher = [sys.executable, "-m", "benchmarks.peers.with_kernels", options.kernels]
    for name in ours:
        flags = [f"--threads={threads}", f"--max-model-len={context}", *OURS[name]]
        flags += ["--kv-cache-dtype=int8", "--dense-precision=checkpoint"]
        urls[name], _ = stack.enter_context(server(gguf, flags, logs / f"{name}.log", launcher))
    for name in PEERS:
        if program := getattr(options, name):
            command = [program, "-m", gguf, "-t", threads, "-tb", threads, "-c", context]
            command += ["-np", 1, "--jinja", *getattr(options, f"{name} flags").split()]
            urls[name] = stack.enter_context(_peer(command, logs / f"{name}.log"))
    return urls


@contextmanager
def _peer(command, log):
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
