"""Compare `leadout fit` with the peak resident memory of a real server. Linux only.

    python benchmarks/memory_peak.py MODEL --max-model-len 4096 [other flags of serve]

The server answers one request of full length. With --kv-cache-memory-bytes, concurrent requests
then fill the rest of that cache. The plan's figure is its `total_bytes`.
"""

import json
import random
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

LEADOUT = [sys.executable, "-m", "leadout"]
REPLY_TOKENS = 8


@contextmanager
def serving(words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*LEADOUT, "serve", *words, "--port", str(port), "--disable-log-requests"]
    with (
        subprocess.Popen(command) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.2)
            else:
                raise RuntimeError("the server did not start")
            yield server.pid, client
        finally:
            server.terminate()


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def measure(words):
    """The planned and the measured bytes."""
    done = subprocess.run([*LEADOUT, "fit", *words, "--json"], stdout=subprocess.PIPE, check=True)
    plan = json.loads(done.stdout)
    length, requests = plan["max_model_len"], plan["max_num_seqs"]
    spare_tokens = plan["parts"].get("spare_cache", 0) // plan["kv_bytes_per_token"]
    with serving(words) as (pid, client):

        def ask(seed, tokens):
            prompt = random.Random(seed).choices(range(100, 280), k=tokens - REPLY_TOKENS)
            body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
            client.post("/v1/completions", json=body).raise_for_status()

        ask(0, length)
        if spare_tokens:
            each = min(spare_tokens // requests + 2 * REPLY_TOKENS, length)
            count = max(requests, -(-spare_tokens // each))
            with ThreadPoolExecutor(requests) as pool:
                list(pool.map(ask, range(1, count + 1), [each] * count))
        return plan["total_bytes"], peak_bytes(pid)


if __name__ == "__main__":
    planned, measured = measure(sys.argv[1:])
    print(f"planned {planned:,} B, measured {measured:,} B, {planned / measured - 1:+.1%}")
