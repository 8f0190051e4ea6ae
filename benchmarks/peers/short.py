"""A short prefill and decoding at a short context, on Leadout and on peers' llama-server programs.

Each side is a server of its own, without speculative decoding. They take turns on the same token
ids. The bandwidth is the bytes of weights that Leadout reads in a second, over the memory's.
"""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import httpx

from benchmarks.internals import Weights
from benchmarks.peers.servers import PEERS, PLAIN, add_options, start
from benchmarks.speed.bandwidth import MemoryProbe
from benchmarks.tables import count, print_table, processor
from benchmarks.timing import in_turns, median_ratio, paired, timed
from support.harness import code, prose

PREFILL, SHORT_PROMPT, DECODE = 512, 16, 48


def seconds(client, prompt, tokens):
    def complete():
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        reply = client.post("/v1/completions", json=body | {"cache_prompt": False})
        usage = reply.raise_for_status().json()["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), tokens), usage

    return timed(complete)


def prefill_rate(client, text):
    return PREFILL / seconds(client, text[:PREFILL], 1)


def decode_rate(client, text):
    prompt = text[:SHORT_PROMPT]
    return DECODE / (seconds(client, prompt, DECODE + 1) - seconds(client, prompt, 1))


def rows(options, gguf, probe):
    with ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        clients = [
            stack.enter_context(httpx.Client(base_url=url, timeout=None, trust_env=False))
            for url in start(stack, options, gguf, 2 * PREFILL, logs, [PLAIN]).values()
        ]
        ids = clients[0].post("/tokenize", json={"content": prose()[:3000] + code()[:3000]}).json()
        texts = [ids["tokens"][SHORT_PROMPT * turn :] for turn in range(options.turns)]
        in_turns([partial(prefill_rate, client) for client in clients], texts[-1:])  # a warm-up
        prefills = in_turns([partial(prefill_rate, client) for client in clients], texts)
        sides = [partial(decode_rate, client) for client in clients]
        *decodes, bandwidths = in_turns([*sides, lambda _: probe.bytes_per_second()], texts)
    share = Weights(gguf).bytes_for_one_token * median_ratio(decodes[0], bandwidths)
    works = ("prefill", prefills, ""), ("decode", decodes, f"{share:.0%}")
    for work, (ours, *peers), last in works:
        cells = (cell for theirs in peers for cell in paired(ours, theirs)[1:])
        yield gguf.name, work, f"{median(ours):.1f}", *cells, last


def main(parser, words):
    parser.add_argument("ggufs", type=Path, nargs="+", help="files of a mixture of experts")
    add_options(parser)
    parser.add_argument("--turns", type=count, default=9)
    options = parser.parse_args(words)
    probe = MemoryProbe(options.threads)
    peers = [each for name in PEERS if getattr(options, name) for each in (name, "Ratio")]
    print_table(
        f"Tokens a second on {processor()}, with {options.kernels} and {options.threads} threads",
        ["File", "Work", "Leadout", *peers, "Bandwidth used"],
        (row for gguf in options.ggufs for row in rows(options, gguf, probe)),
    )
