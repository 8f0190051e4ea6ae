"""What surrounds the kernels: start-up, Python, HTTP, sampling and planning."""

import http.client
import json
import random
import socket
import subprocess
import sys
import time
from contextlib import closing
from statistics import median

import psutil
import torch

from leadout.backends.batch import Segment
from leadout.backends.interface import Pick
from leadout.cache.manager import KvCache
from leadout.cache.sizing import CacheDemand
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.interface import EngineStats, Request
from leadout.engine.job import Job
from leadout.engine.scheduler import Scheduler
from leadout.speculation.cost import CostModel, Load
from leadout.speculation.drafters.ngram import CopyDrafter
from leadout.speculation.planner import Planner
from support.harness import median_ratio, print_table, timed
from support.rig import KERNELS, Rig, make_backend

TOKENS = 48


def stream_gaps(port, prompt):
    """The seconds between a streamed completion's tokens, and the tokens."""
    body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(
            "POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"}
        )
        lines = [
            (time.perf_counter(), line) for line in connection.getresponse() if b"token_ids" in line
        ]
    tokens = [
        t for _, line in lines for t in json.loads(line[6:])["choices"][0].get("token_ids") or ()
    ]
    return (lines[-1][0] - lines[0][0]) / (TOKENS - 1), tokens


def server_rows(bench):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder, prompt = bench.folder("granite"), bench.tokens("granite", 16)
    rig = Rig(
        folder, KERNELS[0], conversion=bench.weights("granite").conversion, threads=bench.threads
    )
    rig.logits(prompt)
    flags = ["--quantization", "nvfp4", "--port", str(port), "--threads", str(bench.threads)]
    flags += ["--speculative-config", '{"method": "none"}']
    command, started = (
        [sys.executable, "-m", "leadout", "serve", folder, *flags],
        time.perf_counter(),
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stderr if f":{port}" in line)
            yield "From the command to a ready server", f"{time.perf_counter() - started:.1f} s"
            served, bare = [], []
            for _ in range(15):
                gap, tokens = stream_gaps(port, prompt)
                time.sleep(0.01)
                segments = (Segment(0, len(prompt) + i, [t], 1) for i, t in enumerate(tokens[:-1]))
                served.append(gap)
                bare.append(
                    sum(timed(rig.decoder, rig.buffer.fill([s])) for s in segments) / (TOKENS - 1)
                )
                time.sleep(0.01)
            yield "A token over HTTP", f"{median(served) * 1e3:.2f} ms"
            yield "Its forward pass alone", f"{median(bare) * 1e3:.2f} ms"
            yield (
                "Share of the round outside the forward pass",
                f"{1 - median_ratio(bare, served):.1%}",
            )
            yield (
                "An idle server's share of one core",
                f"{psutil.Process(server.pid).cpu_percent(3):.1f}%",
            )
        finally:
            server.terminate()


def sampling_rows(bench):
    backend, logits = make_backend(KERNELS[0], bench.threads), torch.randn(1, 100_352) * 3
    for name, options in {
        "greedy": (),
        "temperature 0.7, top-p 0.95": (0.7, 0, 0.95, 0.0),
        "temperature 1, top-k 20": (1.0, 20, 1.0, 0.0),
    }.items():
        picks = [Pick(0, *options, noise_key=random.Random(i).getrandbits(64)) for i in range(200)]
        seconds = median(timed(backend.pick, logits, [pick]) for pick in picks)
        yield f"Sampling from 100,352 tokens, {name}", f"{seconds * 1e3:.2f} ms"


class Bookkeeping:
    """The scheduler, the copy drafter and the planner on one request, with no model."""

    def __init__(self, tokenizer, prompt, reply):
        demand = CacheDemand(
            page_bytes={None: 1, 512: 1},
            max_model_len=2**17,
            max_num_seqs=1,
            max_round_rows=512,
            max_draft_tokens=31,
        )
        cache = KvCache(demand.plan(2**20, take_all=False), lambda *_: None, keep_prefixes=True)
        self.scheduler = Scheduler(cache, EngineStats(), 31)
        self.planner = Planner(CopyDrafter(), None, 31, CostModel())
        self.reply = iter(reply)
        self.job = Job(
            Request(prompt=prompt),
            print,
            tokenizer=tokenizer,
            end_tokens=(),
            max_model_len=2**17,
            constraint=None,
        )
        self.scheduler.add(self.job)
        self.planner.observe(Load(1, 1, 1, 1), 1.0, 0)
        while self.job.uncomputed > 1:
            self.scheduler.schedule(lambda *_: 512)
            self.scheduler.advance(self.job, min(self.job.computed + 512, len(prompt) - 1))

    def round(self):
        [(job, limit)] = self.scheduler.schedule(lambda *_: 512).decoding
        self.planner.plan([job], [limit], limit)
        self.planner.settle(job, [job.commit(next(self.reply), "target", None).id])
        self.scheduler.advance(job, len(job.tokens) - 1)


def planning_rows(bench):
    text, tokenizer = bench.tokens("granite", 12_000), Tokenizer.load(bench.folder("granite"))
    earlier = random.Random(0).choices(text[:10_000], k=90_000)
    loops = {
        len(prompt): Bookkeeping(tokenizer, prompt, text[10_000:])
        for prompt in (text[:10_000], earlier + text[:10_000])
    }
    samples = [[timed(loop.round) for loop in loops.values()] for _ in range(2000)]
    for length, seconds in zip(loops, zip(*samples, strict=True), strict=True):
        yield (
            f"Scheduling and drafting a round at {length:,} tokens",
            f"{median(seconds) * 1e3:.3f} ms",
        )


def overhead_tables(bench):
    rows = (row for part in (server_rows, sampling_rows, planning_rows) for row in part(bench))
    print_table("Around the kernels (Granite, NVFP4 experts, 8-bit dense)", ["What", "Cost"], rows)
