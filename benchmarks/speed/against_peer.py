"""Against llama.cpp, with speculation off. The two sides take turns.

Ours is the whole engine, sampling and text included. The peer is only fed the same tokens, and is
credited with whichever of its attention settings is faster in each figure. Its cache is F16: with
Q8_0, llama-cpp-python 0.3.38 aborts while it builds Granite's graph.
"""

from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import median

from benchmarks.internals import Weights
from benchmarks.peer import Peer, prepare
from benchmarks.speed.bandwidth import MemoryProbe
from benchmarks.tables import print_table
from benchmarks.timing import generate, in_turns, median_ratio, paired, timed

Q4_0 = ("q4_0", "q4_0")
# The model, our dense precision, the peer's formats, and the prompt's length. Without a precision
# of our own, both sides read the peer's file.
AT_LOAD = {
    "Granite, NVFP4 experts, 8-bit dense": ("granite", "8bit", ("nvfp4", "q8_0"), 512),
    "Granite, all NVFP4": ("granite", "nvfp4", Q4_0, 512),
    "Slice, NVFP4 experts, 8-bit dense": ("slice", "8bit", ("nvfp4", "q8_0"), 256),
}
LONG = {
    "Granite, Q4_0": ("granite", None, Q4_0, 8192),
    "Slice": ("slice", "8bit", ("q4_0", "q8_0"), 16384),
}
SHORT_PROMPT, CHUNK, DECODE_TOKENS, PREFILL_TURNS, DECODE_TURNS = 16, 512, 32, 4, 8
COLUMNS = ["llama.cpp", "Ratio (middle half)"]


@contextmanager
def loaded(bench, model, dense, formats, length, **options):
    """Our model, the path that it read, and llama.cpp with and without flash attention."""
    gguf = prepare(bench.folder(model), bench.work_folder / "peer", formats)
    path, context = bench.folder(model) if dense else gguf, length + 2 * DECODE_TOKENS
    options |= {"dense_precision": dense or "checkpoint", "max_model_len": context}
    with bench.load(model, None if dense else gguf, **options) as ours, ExitStack() as stack:
        peers = [
            stack.enter_context(closing(Peer(gguf, bench.threads, context, flash_attention=each)))
            for each in (True, False)
        ]
        yield ours, path, peers


def against_best(ours, *by_setting):
    return paired(ours, max(by_setting, key=median))


def decode_rates(ours, peers, prompt, *others):
    """Ours, each peer's, and what `others` return in the same turns. The peers hold `prompt`."""
    tokens = generate(ours, prompt, DECODE_TOKENS).tokens

    def theirs(peer, _):
        rate = peer.decode_rate(tokens)
        peer.rewind(len(prompt))
        return rate

    sides = [lambda _: generate(ours, prompt, DECODE_TOKENS + 1).decode_rate]
    sides += [partial(theirs, peer) for peer in peers]
    return in_turns([*sides, *others], range(DECODE_TURNS))


def short_row(bench, probe, model, dense, formats, length):
    text = bench.tokens(model, length + PREFILL_TURNS)
    # Each starts elsewhere, so that none is cached.
    prompts = [text[turn:][:length] for turn in range(PREFILL_TURNS)]
    with loaded(bench, model, dense, formats, length) as (ours, path, peers):
        sides = [lambda prompt: generate(ours, prompt, 1).prefill_seconds]
        sides += [partial(timed, peer.restart) for peer in peers]
        prefill = [[length / each for each in own] for own in in_turns(sides, prompts)]
        for peer in peers:
            peer.restart(text[:SHORT_PROMPT])
        *decode, bandwidth = decode_rates(
            ours, peers, text[:SHORT_PROMPT], lambda _: probe.bytes_per_second()
        )
    size = Weights(path, dense).bytes_for_one_token
    share = size * median_ratio(decode[0], bandwidth)
    return *against_best(*decode), *against_best(*prefill), round(size / 1e6), f"{share:.0%}"


def long_rows(bench, name, model, dense, formats, length):
    text = bench.tokens(model, length)

    def their_chunk(peer, start):
        return timed(peer.feed, text[start : start + CHUNK])

    with loaded(bench, model, dense, formats, length, kv_cache_dtype="int8") as (ours, _, peers):
        for peer in peers:
            peer.restart(text[:SHORT_PROMPT])
        short = decode_rates(ours, peers, text[:SHORT_PROMPT])
        yield name, "decode at a short context", *against_best(*short)
        for peer in peers:
            peer.restart([])
        # What is before each chunk is cached.
        sides = [lambda start: generate(ours, text[: start + CHUNK], 1).prefill_seconds]
        sides += [partial(their_chunk, peer) for peer in peers]
        rates = ([length / sum(own)] for own in in_turns(sides, range(0, length, CHUNK)))
        yield name, f"prefill of {length:,}", *against_best(*rates)
        yield name, f"decode at {length:,}", *against_best(*decode_rates(ours, peers, text))


def at_load_table(bench):
    probe = MemoryProbe(bench.threads)
    cases = {name: case for name, case in AT_LOAD.items() if case[0] in bench.models}
    print_table(
        "Tokens a second, quantised at load",
        ["Model", "Decode", *COLUMNS, "Prefill", *COLUMNS, "MB a token", "Bandwidth used"],
        ((name, *short_row(bench, probe, *case)) for name, case in cases.items()),
    )


def long_context_table(bench):
    cases = [(name, *case) for name, case in LONG.items() if case[0] in bench.models]
    print_table(
        "Tokens a second, with our int8 cache",
        ["Model", "Work", "Leadout", *COLUMNS],
        (row for case in cases for row in long_rows(bench, *case)),
    )
