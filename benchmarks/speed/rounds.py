"""Single forward passes against their floors."""

from statistics import median

import torch

from benchmarks.internals import BareModel
from benchmarks.speed.bandwidth import MemoryProbe
from benchmarks.tables import print_table
from benchmarks.timing import median_ratio

ROW_COUNTS = (1, 2, 4, 8, 16)
CONTEXT, SAMPLES = 64, 27


def round_rows(bench, model):
    bare, probe = BareModel(bench.folder(model), bench.threads), MemoryProbe(bench.threads)
    tokens = bench.tokens(model, 2048)
    bare.forward(0, tokens[:CONTEXT])
    for rows in ROW_COUNTS:
        samples = []
        for sample in range(SAMPLES):
            if sample % 3 == 0:
                bandwidth, a_row = probe.bytes_per_second(), bare.arithmetic_seconds()
            seconds, size = bare.forward(CONTEXT, tokens[CONTEXT + sample * rows :][:rows])
            samples.append((size, seconds, size / bandwidth, rows * a_row))
        sizes, seconds, *floors = zip(*samples, strict=True)
        ratio = median_ratio(seconds, list(map(max, *floors)))
        times = (f"{median(each) * 1e3:.1f}" for each in (seconds, *floors))
        yield model.capitalize(), rows, round(median(sizes) / 1e6), *times, f"{ratio:.2f}"


@torch.inference_mode()
def table(bench):
    header = ["Model", "Rows", "MB read", "ms", "Floor by bytes", "Floor by arithmetic"]
    print_table(
        "Rounds, with NVFP4 experts and 8-bit dense weights",
        [*header, "Times the floor"],
        (row for model in bench.models for row in round_rows(bench, model)),
    )
