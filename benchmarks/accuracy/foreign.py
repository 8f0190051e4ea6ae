"""Checkpoints that mlx-lm and AutoRound make of real models. It needs the `peer` extra."""

from contextlib import ExitStack
from functools import partial
from statistics import median

import torch
from safetensors.torch import load_file

from benchmarks.models import SMOLLM, Bench, encode, load
from benchmarks.tables import print_table
from benchmarks.timing import generate, in_turns, median_ratio
from leadout.checkpoints.locate import locate
from leadout.models.describe import describe_model
from leadout.models.precision import matrices
from support import foreign
from support.harness import code, granite_folder, prose
from support.rig import KERNELS, Rig, mean_kl

TABLES = {name: f"benchmarks.accuracy.foreign:{name}_table" for name in ("mlx", "packed", "speed")}
MLX_RECIPES = {"4": {"q_bits": 4}, "6": {"q_bits": 6}, "mixed": {"quant_predicate": "mixed_3_6"}}
# By default, mlx-lm leaves a third of Granite's weights at 8 bits.
UNIFORM = {"uniform-4": {"q_bits": 4, "quant_predicate": lambda *_: True}}
# AutoRound's name for each, and whether its groups are symmetric.
PACKINGS = [("auto_awq", False), ("auto_gptq", False), ("auto_gptq", True), ("auto_round", False)]
TOKENS_EACH, TURNS, PREFILL, SHORT_PROMPT, DECODE = 256, 11, 512, 16, 64


def smollm_folder():
    source = locate(SMOLLM)
    source.fetch_weights()
    return source.folder


def mlx_folder(bench, name, source, recipe):
    folder = bench.work_folder / f"{name}-mlx-{recipe}"
    return (
        folder
        if folder.exists()
        else foreign.to_mlx(source, folder, **(MLX_RECIPES | UNIFORM)[recipe])
    )


def mlx_rows(bench):
    for name, source in (("SmolLM2", smollm_folder()), ("Granite", granite_folder())):
        texts = [encode(source, text)[:TOKENS_EACH] for text in (prose(), code())]
        for recipe in MLX_RECIPES:
            folder = mlx_folder(bench, name, source, recipe)
            expected = torch.cat([foreign.mlx_logits(folder, each) for each in texts])
            rigs = (Rig(folder, backend, slots=1) for backend in ("reference", KERNELS[0]))
            found = (torch.cat([rig.logits(each) for each in texts]) for rig in rigs)
            yield name, recipe, *(f"{mean_kl(each, expected):.5f}" for each in found)


@torch.inference_mode()
def mlx_table(bench):
    print_table("Mean KL from mlx-lm", ["Model", "Bits", "Reference", "CPU"], mlx_rows(bench))


def autorounds_weights(tensors, matrix, packing):
    """By AutoRound's own layers. It has none for AWQ on a CPU, but a function."""
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    module, (outputs, inputs) = matrix.values.name.rpartition(".")[0], matrix.shape
    parts = {name: tensors[f"{module}.{name}"] for name in ("qweight", "qzeros", "scales")}
    if packing == "auto_awq":
        return dequantize_gemm(*parts.values(), 4, 64).T
    kind = qlinear_torch_zp if packing == "auto_gptq" else qlinear_torch
    layer = kind.QuantLinear(4, 64, inputs, outputs, bias=False)
    layer.load_state_dict(parts, strict=False)
    return layer(torch.eye(inputs, dtype=torch.float16)).T


def packed_rows(bench):
    from auto_round import AutoRound

    for packing, is_symmetric in PACKINGS:
        parent = bench.work_folder / f"SmolLM2-{packing}-{is_symmetric}"
        if not parent.exists():
            options = {"bits": 4, "group_size": 64, "sym": is_symmetric, "disable_opt_rtn": True}
            AutoRound(str(smollm_folder()), iters=0, **options).quantize_and_save(
                str(parent), packing
            )
        folder = next(parent.rglob("config.json")).parent
        tensors = load_file(folder / "model.safetensors")
        packed = [m for m, _ in matrices(describe_model(locate(str(folder)))) if m.is_quantized]
        equal = sum(
            torch.equal(each.read().dequantize().half(), autorounds_weights(tensors, each, packing))
            for each in packed
        )
        yield packing, "yes" if is_symmetric else "no", f"{equal} of {len(packed)}"


@torch.no_grad()
def packed_table(bench):
    columns = ["Format", "Symmetric", "Matrices that equal AutoRound's"]
    print_table("SmolLM2 in 4 bits", columns, list(packed_rows(bench)))


def speed_table(bench):
    from benchmarks.peer import prepare

    def prefill_rate(loaded, prompt):
        return PREFILL / generate(loaded, prompt, 1).prefill_seconds

    def decode_rate(loaded, prompt):
        return generate(loaded, prompt[:SHORT_PROMPT], DECODE).decode_rate

    files = {
        "Q4_0": prepare(granite_folder(), bench.work_folder, ("q4_0", "q4_0")),
        "MLX, all in 4 bits": mlx_folder(bench, "Granite", granite_folder(), "uniform-4"),
        "MLX, mlx-lm's 4-bit default": mlx_folder(bench, "Granite", granite_folder(), "4"),
    }
    text = bench.tokens("granite", PREFILL + TURNS)
    # Each starts elsewhere, so that none is cached.
    prompts = [text[turn:][:PREFILL] for turn in range(TURNS)]
    with ExitStack() as stack:
        sides = [stack.enter_context(load(each, threads=bench.threads)) for each in files.values()]
        rates = [
            in_turns([partial(rate, side) for side in sides], prompts)
            for rate in (decode_rate, prefill_rate)
        ]
    rows = (
        [name, *(f"{median(x[index]):.1f} ({median_ratio(x[index], x[0]):.2f})" for x in rates)]
        for index, name in enumerate(files)
    )
    print_table("Granite, in tokens a second", ["File", "Decode", "Prefill"], rows)


def main(parser, words):
    Bench(parser, words, TABLES).print_tables()
