"""The mlx back end: its accuracy on SmolLM2, and the time that Python takes to build a round.

It needs the `peer` extra, and on Linux `mlx[cpu]`.
"""

from dataclasses import replace
from functools import partial
from statistics import median

import mlx.core as mx
import torch

from benchmarks.models import SMOLLM, encode
from benchmarks.tables import parse_with_tables, print_table
from benchmarks.timing import in_turns, median_ratio, timed
from leadout.backends.interface import Pick
from leadout.backends.mlx.backend import MlxBackend
from leadout.checkpoints.locate import locate
from leadout.models.precision import Conversion
from leadout.tools.doctor.card.random_laguna import LagunaShape, RandomLaguna
from support.harness import code, prose
from support.laguna_files import target_config
from support.rig import Rig, mean_kl

TOKENS_EACH = 200
SETUPS = {
    "FP32": ("mlx", Conversion(), torch.bfloat16),
    "BF16, as under Metal": ("mlx-bf16", Conversion(), torch.bfloat16),
    "BF16, with the int8 cache": ("mlx-bf16", Conversion(), torch.int8),
    "BF16, with NVFP4 MLPs and 8-bit dense": (
        "mlx-bf16",
        Conversion("nvfp4", "8bit"),
        torch.bfloat16,
    ),
}
# All of Laguna-S's layers, heads and experts. The widths are small, so that the rounds can also be
# evaluated here; they change nothing in the graph but its shapes.
SHAPE = LagunaShape(
    hidden=64, dense_inner=64, expert_inner=64, vocabulary=1024, cache_dtype=torch.bfloat16
)
CONTEXT, SAMPLES = 32, 21


def accuracy_rows():
    source = locate(SMOLLM)
    source.fetch_weights()
    texts = [encode(source.folder, text)[:TOKENS_EACH] for text in (prose(), code())]

    def logits(backend, conversion, cache_dtype):
        """A prefill, and then rounds of 8."""
        rig, half = (
            Rig(source.folder, backend, conversion=conversion, cache_dtype=cache_dtype),
            TOKENS_EACH // 2,
        )
        parts = [
            (rig.logits(each[:half]), rig.logits(each[half:], 8, start=half)) for each in texts
        ]
        return torch.cat([part for pair in parts for part in pair])

    for name, (backend, conversion, cache_dtype) in SETUPS.items():
        expected = logits("reference", conversion, torch.bfloat16)
        yield name, f"{mean_kl(logits(backend, conversion, cache_dtype), expected):.5f}"


def peer_round():
    """Returns a function that builds mlx-lm's graph for so many rows, with the same formats."""
    from mlx import nn
    from mlx_lm.models import laguna

    widths = ("hidden", "intermediate", "moe_intermediate", "shared_expert_intermediate")
    config = target_config("07614121", vocab_size=SHAPE.vocabulary)
    config |= {f"{name}_size": SHAPE.hidden for name in widths}
    model = laguna.Model(laguna.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)

    def quantization(path, module):
        if not hasattr(module, "to_quantized") or path.endswith(("gate.proj", "g_proj", "tokens")):
            return False
        nvfp4 = {"group_size": 16, "bits": 4, "mode": "nvfp4"}
        return nvfp4 if "switch_mlp" in path else {"group_size": 32, "bits": 8}

    nn.quantize(model, class_predicate=quantization)
    cache = model.make_cache()
    return lambda rows: model(mx.array([[5] * rows]), cache).argmax(-1)


def own_round(shape):
    """The same for Leadout, and a function that evaluates it."""
    backend = MlxBackend(mx.bfloat16)
    model, position = RandomLaguna(backend, shape, 1024, CONTEXT), 0

    def build(rows):
        nonlocal position
        backend.pick(model.round(position, [5] * rows, rows), [Pick(row) for row in range(rows)])
        position += rows

    return build, backend.wait


def graph_rows():
    plain, drafting = own_round(replace(SHAPE, draft_layers=0)), own_round(SHAPE)
    peer, outputs = peer_round(), []
    sides = (
        plain,
        drafting,
        (lambda rows: outputs.append(peer(rows)), lambda: mx.eval(outputs.pop())),
    )

    def building(build, evaluate, rows):
        seconds = timed(build, rows)
        evaluate()
        return seconds

    sides = [partial(building, *side) for side in sides]
    in_turns(sides, [CONTEXT])
    for rows in (1, 8):
        seconds = in_turns(sides, [rows] * SAMPLES)
        times = (f"{1e3 * median(own):.2f}" for own in seconds)
        yield rows, *times, f"{median_ratio(seconds[0], seconds[2]):.2f}"


@torch.inference_mode()
def main(parser, words):
    graph = ["Rows", "Leadout", "With the drafter's context", "mlx-lm", "Leadout / mlx-lm"]
    tables = {
        "accuracy": ("Against the reference back end", ["Products", "Mean KL"], accuracy_rows),
        "graph": ("Milliseconds to build a round of Laguna-S", graph, graph_rows),
    }
    chosen = parse_with_tables(parser, words, tables).tables
    print(f"MLX {mx.__version__} on {mx.default_device()}")
    for title, header, rows in map(tables.get, chosen):
        print_table(title, header, rows())
