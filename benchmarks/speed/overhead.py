"""What surrounds the kernels: start-up, Python and HTTP."""

import json
import time
from statistics import mean, median

from benchmarks.internals import BareModel
from benchmarks.models import PLAIN
from benchmarks.serving import serving
from benchmarks.tables import print_table
from benchmarks.timing import in_turns, median_ratio

TOKENS, TURNS = 48, 15


def stream(client, prompt):
    """The mean seconds between a streamed completion's tokens, and the tokens."""
    body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}
    with client.stream("POST", "/v1/completions", json=body) as response:
        lines = [(time.perf_counter(), x) for x in response.iter_lines() if "token_ids" in x]
    choices = (json.loads(line.removeprefix("data: "))["choices"][0] for _, line in lines)
    tokens = [token for choice in choices for token in choice.get("token_ids") or ()]
    return (lines[-1][0] - lines[0][0]) / (TOKENS - 1), tokens


def rows(bench):
    folder, prompt = bench.folder("granite"), bench.tokens("granite", 16)
    bare = BareModel(folder, bench.threads)
    bare.forward(0, prompt)

    def alone(_):
        return mean(bare.forward(at, [t])[0] for at, t in enumerate(tokens[:-1], len(prompt)))

    flags = ["--quantization=nvfp4", f"--threads={bench.threads}"]
    flags += ["--speculative-config", json.dumps(PLAIN)]
    started = time.perf_counter()
    with serving(folder, flags) as (client, process):
        yield "From the command to a ready server", f"{time.perf_counter() - started:.1f} s"
        _, tokens = stream(client, prompt)
        served, passes = in_turns([lambda _: stream(client, prompt)[0], alone], range(TURNS))
        yield "A token over HTTP", f"{median(served) * 1e3:.2f} ms"
        yield "Its forward pass alone", f"{median(passes) * 1e3:.2f} ms"
        yield "Share outside the forward pass", f"{1 - median_ratio(passes, served):.1%}"
        yield "An idle server's share of one core", f"{process.cpu_percent(3):.1f}%"


def table(bench):
    title = "Around the kernels (Granite, NVFP4 experts, 8-bit dense)"
    print_table(title, ["What", "Cost"], rows(bench))
