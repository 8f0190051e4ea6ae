"""Dense weights in fewer bits, against 8. The sides take turns, in loading too."""

from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks.tables import print_table
from benchmarks.timing import generate, in_turns, median_ratio, timed

PRECISIONS = "8bit", "6bit", "5bit", "nvfp4"
LOADS, TURNS, PREFILL, SHORT_PROMPT, DECODE = 3, 9, 256, 16, 48


def rows(bench, model):
    def load_seconds(load, _turn):
        return timed(lambda: load().close())

    def prefill_rate(loaded, prompt):
        return PREFILL / generate(loaded, prompt, 1).prefill_seconds

    def decode_rate(loaded, prompt):
        return generate(loaded, prompt[:SHORT_PROMPT], DECODE).decode_rate

    text = bench.tokens(model, PREFILL + TURNS)
    # Each starts elsewhere, so that none is cached.
    prompts = [text[turn:][:PREFILL] for turn in range(TURNS)]
    loads = [partial(bench.load, model, dense_precision=each) for each in PRECISIONS]
    loading = in_turns([partial(load_seconds, load) for load in loads], range(LOADS))
    with ExitStack() as stack:
        sides = [stack.enter_context(load()) for load in loads]
        decode, prefill = (
            in_turns([partial(rate, side) for side in sides], prompts)
            for rate in (decode_rate, prefill_rate)
        )
    for index, precision in enumerate(PRECISIONS):
        cells = (
            f"{median(each[index]):.1f} ({median_ratio(each[index], each[0]):.2f})"
            for each in (decode, prefill, loading)
        )
        yield model.capitalize(), precision, *cells


def table(bench):
    print_table(
        "With NVFP4 experts (and as a multiple of 8 bits)",
        ["Model", "Dense weights", "Decode, tokens a second", "Prefill", "Loading, seconds"],
        (row for model in bench.models for row in rows(bench, model)),
    )
