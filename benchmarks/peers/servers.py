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
# Each setting is a server of its own. Repacking helps some of ik's types and harms others, and
# llama.cpp repacks by default.
PEERS = {
    "ik_llama.cpp": ["-fa on -ctk q8_0 -ctv q8_0", "-fa on -ctk q8_0 -ctv q8_0 -rtr"],
    "llama.cpp": ["-fa on", "-fa off"],
}


def add_options(parser):
    for name, settings in PEERS.items():
        flag = "--" + name.removesuffix(".cpp").replace("_", "-")
        parser.add_argument(flag, dest=name, type=Path, metavar="PROGRAM", help="its llama-server")
        parser.add_argument(
            f"{flag}-flags",
            dest=f"{name} flags",
            action="append",
            help=f"once for each setting; by default {' and '.join(map(repr, settings))}",
            metavar="FLAGS",
        )
    parser.add_argument("--kernels", choices=KERNELS, default=KERNELS[0], help="Leadout's")
    parser.add_argument("--threads", type=count, default=2)


def start(stack, options, gguf, context, logs, ours=tuple(OURS)):
    """Each side's URL. A peer's side is named by the peer and its flags."""
    urls, threads = {}, options.threads
    launcher = [sys.executable, "-m", "benchmarks.peers.with_kernels", options.kernels]
    for name in ours:
        flags = [f"--threads={threads}", f"--max-model-len={context}", *OURS[name]]
        flags += ["--kv-cache-dtype=int8", "--dense-precision=checkpoint"]
        urls[name], _ = stack.enter_context(server(gguf, flags, logs / f"{name}.log", launcher))
    for name, settings in PEERS.items():
        if not (program := getattr(options, name)):
            continue
        # ik_llama.cpp writes a log where it runs, so each runs in the folder of the logs.
        command = [program.absolute(), "-m", gguf.absolute(), "-c", context, "-np", 1]
        command += ["-t", threads, "-tb", threads]
        for flags in getattr(options, f"{name} flags") or settings:
            log = logs / f"{name}-{len(urls)}.log"
            peer = _peer([*command, "--jinja", *flags.split()], log)
            urls[f"{name} {flags}"] = stack.enter_context(peer)
    return urls


@contextmanager
def _peer(command, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [*command, "--host", "127.0.0.1", "--port", port]
    with (
        log.open("w") as sink,
        subprocess.Popen(
            list(map(str, command)), stdout=sink, stderr=sink, cwd=log.parent
        ) as process,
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
