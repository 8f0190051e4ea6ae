"""An agent's work: this build, an earlier one and llama.cpp take turns, without speculation.

Each build has its best 8-bit cache. llama.cpp has F16, since its Q8_0 cache aborts on Granite, and
is credited with the faster of its attention settings in each row.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

from peer import Peer, prepare
from speed_peer import PEER_SETTINGS, peer_decode
from support.harness import median_ratio, print_table, timed

EARLIER = "b5c76c8"
CACHES = ("int8", "fp8")
CHUNK, DECODE_TOKENS, DECODE_TURNS, BLOCK_DEPTH = 512, 24, 12, 65536
Q4_0 = ("q4_0", "q4_0")
# The model, the peer's formats, whether we read its file, and the long context if there is one.
CASES = {
    "Granite Q4_0": ("granite", Q4_0, True, 8192),
    "Granite Q4_K_M": ("granite", "q4_k_m", True, None),
    "Laguna slice": ("slice", ("q4_0", "q8_0"), False, 16384),
}


def install_earlier(work_folder):
    target = work_folder / f"leadout-{EARLIER}"
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=work_folder) as scratch:
            archive, built = Path(scratch, "source.tar"), Path(scratch, "built")
            subprocess.run(["git", "archive", "-o", archive, EARLIER], check=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", built, archive], check=True)
            built.replace(target)
    return target


@contextmanager
def side(installed=None):
    """Yields a function that calls a method of `speed_side.Side`."""
    command, environment = [sys.executable, Path(__file__).with_name("speed_side.py")], None
    if installed:  # without `site`, whose hooks would find an editable install first
        command.insert(1, "-S")
        paths = os.pathsep.join([str(installed), sysconfig.get_path("purelib")])
        environment = os.environ | {"PYTHONPATH": paths}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:

        def call(name, *arguments, **options):
            print(json.dumps([name, arguments, options]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


def figures(name, ours, earlier, peers=(), share=""):
    """From samples that were taken in turns."""
    theirs = max(peers, key=median, default=None)
    peer = (f"{median(theirs):.1f}", f"{median_ratio(ours, theirs):.2f}") if theirs else ("", "")
    own = f"{median(ours):.1f}", f"{median(earlier):.1f}", f"{median_ratio(ours, earlier):.2f}"
    return name, *own, *peer, share


def decode_row(bench, name, builds, peers, prompt, token_bytes):
    """The peers hold `prompt` but for its last token."""
    rates, shares = [[] for _ in (*builds, *peers)], []
    for turn in range(DECODE_TURNS):
        # Each build comes after the peers as often, since their threads spin on for a while.
        for call, own in list(zip(builds, rates, strict=False))[:: 1 if turn % 2 else -1]:
            tokens, _, seconds = call("generate", prompt, DECODE_TOKENS + 1)
            own.append(DECODE_TOKENS / seconds)
        shares.append(rates[0][-1] * token_bytes / bench.probe.bytes_per_second())
        for peer, own in zip(peers, rates[len(builds) :], strict=True):
            own.append(peer_decode(peer, tokens[:8]))
            peer.rewind(len(prompt) - 1)
    return figures(name, *rates[:2], rates[2:], f"{median(shares):.0%}")


def prefill_seconds(builds, peers, text, start):
    """Of the chunk at `start`. What is before it is cached."""
    ours = [call("generate", text[: start + CHUNK], 1)[1] for call in builds]
    return ours + [timed(peer.feed, text[start : start + CHUNK]) for peer in peers]


def case_rows(bench, builds, name, model, formats, same_file, context):
    gguf = prepare(bench.folder(model), bench.work_folder / "peer", formats)
    length = (context or CHUNK) + 64
    options = {"max_model_len": length, "threads": bench.threads}
    if same_file:
        options["dense_precision"] = "checkpoint"
    for call, cache in zip(builds, CACHES, strict=True):
        call(
            "load", str(gguf if same_file else bench.folder(model)), kv_cache_dtype=cache, **options
        )
    weights = bench.weights(model, *(("checkpoint", gguf) if same_file else ()))
    text = bench.tokens(model, max(context or 0, 6 * CHUNK))
    with ExitStack() as stack:
        peers = [
            stack.enter_context(closing(Peer(gguf, bench.threads, length, *setting)))
            for setting in PEER_SETTINGS.values()
        ]

        def reset(tokens=()):
            for peer in peers:
                peer.reset()
                peer.feed(list(tokens))

        reset(text[:15])
        size = weights.bytes_for_one_token
        yield decode_row(bench, f"{name}: decode", builds, peers, text[:16], size)
        if model == "granite":
            turns = [
                reset() or prefill_seconds(builds, peers, text[i * CHUNK :], 0) for i in range(1, 6)
            ]
            rates = [[CHUNK / each for each in own] for own in zip(*turns, strict=True)]
            yield figures(f"{name}: prefill of {CHUNK}", *rates[:2], rates[2:])
        if context:
            reset()
            turns = [prefill_seconds(builds, peers, text, at) for at in range(0, context, CHUNK)]
            rates = [[context / sum(own)] for own in zip(*turns, strict=True)]
            yield figures(f"{name}: whole prefill of {context:,}", *rates[:2], rates[2:])
        if context and model == "granite":
            size += weights.cache_bytes(context)
            yield decode_row(
                bench, f"{name}: decode at {context:,}", builds, peers, [*text[:context], 0], size
            )


def block_rows(bench, builds):
    for call, cache in zip(builds, CACHES, strict=True):
        call("fill_block", cache, BLOCK_DEPTH, bench.threads)
    size = BLOCK_DEPTH * 8 * 2 * (128 + 4) + 3072 * 128 * (2 * 48 + 2 * 8) * 34 / 32
    for rows in (1, 8):
        rates, shares = ([], []), []
        for _ in range(15):
            for call, own in zip(builds, rates, strict=True):
                bandwidth = bench.probe.bytes_per_second()  # it also empties the caches
                own.append(1 / call("run_block", rows))
            shares.append(rates[0][-1] * size / bandwidth)
        name = f"One Laguna-S attention block at {BLOCK_DEPTH:,}: passes of {rows} row(s)"
        yield figures(name, *rates, share=f"{median(shares):.0%}")


def rows(bench):
    with side() as ours, side(install_earlier(bench.work_folder)) as earlier:
        for name, case in CASES.items():
            if case[0] in bench.models:
                yield from case_rows(bench, (ours, earlier), name, *case)
        yield from block_rows(bench, (ours, earlier))


def agent_tables(bench):
    header = ["Work", "Leadout", EARLIER, "Ratio", "llama.cpp", "Ratio", "Share of bandwidth"]
    print_table("Tokens a second", header, rows(bench))
