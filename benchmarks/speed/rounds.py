"""Single forward passes against their floors."""

from statistics import median

import torch

from benchmarks.internals import BareModel
from benchmarks.speed.bandwidth import MemoryProbe
from benchmarks.tables import print_table
from benchmarks.timing import median_ratio

ROW_COUNTS = (1, 2, 4, 8, 16)
CONTEXT, SAMPLES = 64, 27


def round_rows(bench, name, path, text):
    bare, probe = BareModel(path, bench.threads), MemoryProbe(bench.threads)
    tokens = bench.tokens(text, 2048)
    for rows in ROW_COUNTS:
        samples = []
        bare.forward(0, tokens[:CONTEXT])
        for sample in range(SAMPLES):
            if sample % 3 == 0:
                bandwidth, a_row = probe.bytes_per_second(), bare.arithmetic_seconds()
            # Every row holds, so a recurrent layer replays as many as it ever does.
            start = CONTEXT + sample * rows
            seconds, size = bare.forward(start, tokens[start : start + rows])
            samples.append((size, seconds, size / bandwidth, rows * a_row))
        sizes, seconds, *floors = zip(*samples, strict=True)
        ratio = median_ratio(seconds, list(map(max, *floors)))
        times = (f"{median(each) * 1e3:.1f}" for each in (seconds, *floors))
        yield name, rows, round(median(sizes) / 1e6), *times, f"{ratio:.2f}"


@torch.inference_mode()
def print_rounds(title, bench, models):
    """`models` gives each name a path, and the model whose tokens it takes."""
    header = ["Model", "Rows", "MB read", "ms", "Floor by bytes", "Floor by arithmetic"]
    print_table(
        title,
        [*header, "Times the floor"],
        (row for name, model in models.items() for row in round_rows(bench, name, *model)),
    )


def table(bench):
    models = {model.capitalize(): (bench.folder(model), model) for model in bench.models}
    print_rounds("Rounds, with NVFP4 experts and 8-bit dense weights", bench, models)
