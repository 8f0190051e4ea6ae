"""Compare `leadout fit` with the peak resident memory of a real server. Linux only.

The server answers one request of full length. With --kv-cache-memory-bytes, concurrent requests
then fill the rest of that cache. The plan's figure is its `total_bytes`.
"""

import argparse
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.serving import serving
from support.servers import peak_bytes

REPLY_TOKENS = 8


def measure(model, flags):
    """The planned and the measured bytes."""
    fit = [sys.executable, "-m", "leadout", "fit", model, *flags, "--json"]
    plan = json.loads(subprocess.check_output(fit))
    length, requests = plan["max_model_len"], plan["max_num_seqs"]
    spare_tokens = plan["parts"].get("spare_cache", 0) // plan["kv_bytes_per_token"]
    with serving(model, flags) as (client, process):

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
        return plan["total_bytes"], peak_bytes(process)


def main(parser, words):
    parser.add_argument("model")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="of `leadout serve`")
    options = parser.parse_args(words)
    planned, measured = measure(options.model, options.flags)
    print(f"planned {planned:,} B, measured {measured:,} B, {planned / measured - 1:+.1%}")
