"""A whole Laguna-XS of random weights, with a drafter, served under a ceiling of 10 GiB."""

import json
import random
import shutil
import string
import subprocess
import sys
import time

import psutil

from benchmarks.models import random_drafter
from benchmarks.serving import serving
from benchmarks.tables import print_table
from support.laguna_files import write_xs
from support.servers import peak_bytes

CEILING = 10 * 2**30
NEEDED_DISK = 43 * 10**9
# Of each of the user's messages.
WORDS = (3400, 900, 900)
REPLY_TOKENS = 48


def files(bench):
    model, drafter = bench.work_folder / "xs", bench.work_folder / "xs-drafter"
    if not model.exists():
        if shutil.disk_usage(bench.work_folder).free < NEEDED_DISK:
            sys.exit(f"error: {bench.work_folder} needs {NEEDED_DISK / 1e9:.0f} GB free")
        write_xs(model)
    if not drafter.exists():
        random_drafter(drafter, model, layers=5, variant="laguna")
    return model, drafter


def turn(client, messages):
    """Adds the reply to `messages`."""
    body = {"messages": messages, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "seed": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    body["chat_template_kwargs"] = {"enable_thinking": False}
    times, text, before = [time.perf_counter()], "", client.get("/page/status").json()
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
            chunk = json.loads(line[6:])
            if piece := "".join(each["delta"].get("content") or "" for each in chunk["choices"]):
                times.append(time.perf_counter())
                text += piece
    messages.append({"role": "assistant", "content": text})
    after, usage = client.get("/page/status").json(), chunk["usage"]
    misses, reads = (after[name] - before[name] for name in ("expert_misses", "expert_reads"))
    new = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    prefill, decode = new / (times[1] - times[0]), (REPLY_TOKENS - 1) / (times[-1] - times[1])
    return (
        usage["total_tokens"],
        new,
        f"{prefill:.0f}",
        f"{decode:.1f}",
        f"{1 - misses / reads:.0%}",
    )


def cancellation_seconds(client):
    """From dropping a request in its first chunk until the server has let go of it."""
    body = {"prompt": list(range(1000, 5000)), "stream": True}
    with client.stream("POST", "/v1/completions", json=body):
        time.sleep(5)
    started = time.perf_counter()
    while client.get("/page/status").json()["running"]:
        time.sleep(0.05)
    return time.perf_counter() - started


def table(bench):
    model, drafter = files(bench)
    share = CEILING / psutil.virtual_memory().total
    flags = ["-md", str(drafter), "--gpu-memory-utilization", str(share)]
    flags += ["--threads", str(bench.threads)]
    subprocess.run([sys.executable, "-m", "leadout", "fit", model, *flags], check=True)
    generator, messages, seconds = random.Random(0), [], []
    for talks in (False, True):
        started = time.perf_counter()
        with serving(model, flags) as (client, process):
            seconds.append(time.perf_counter() - started)
            rows = []
            for count in WORDS * talks:
                letters = (
                    "".join(generator.choices(string.ascii_lowercase, k=3)) for _ in range(count)
                )
                messages.append({"role": "user", "content": " ".join(letters)})
                rows.append(turn(client, messages))
            peak, cancelling = peak_bytes(process), talks and cancellation_seconds(client)
    print_table("Turns", ["Context", "New tokens", "Prefill", "Decode", "Hit rate"], rows)
    print(f"\nStarts: {seconds[0]:.0f} s, then {seconds[1]:.0f} s. Peak: {peak / 2**30:.2f} GiB.")
    print(f"A cancellation in a prefill chunk took {cancelling:.1f} s.")
