"""The stages that measure. Each takes a `Setup`, and a function for its results."""

import random
from dataclasses import dataclass, replace

import torch

from benchmarks.gpu.engine import WrongResultError, check_engine
from benchmarks.gpu.kernels import compare_kernels
from leadout.backends.cuda.device import open_device
from leadout.backends.device_memory import device_memory
from leadout.backends.reference.backend import ReferenceBackend
from leadout.backends.select import create_backend
from leadout.tools.doctor.card.random_laguna import (
    BF16,
    DRAFT_BLOCK,
    LAYER_PERIOD,
    LagunaShape,
    RandomLaguna,
)
from leadout.tools.doctor.card.timing import Stopwatch, Timer, measure_ceilings
from support import laguna_files

ROW_COUNTS = (1, 4, 8, 16)
# Of a row of logits. Random layers multiply rounding errors, and a wrong kernel gives about 1.
MEDIAN_ERROR, WORST_ERROR, W4A4_FACTOR = 0.12, 0.4, 4
BF16_LAYERS = 8
# A layer with its cache, and all else: the ends, the drafter and a prefill's temporaries.
LAYER_BYTES, OTHER_BYTES = 1_550_000_000, 8 * 10**9


@dataclass(frozen=True, kw_only=True)
class Setup:
    shape: LagunaShape
    w4a4: bool = False
    enforce_eager: bool = False
    prompt: int = 8192
    depth: int = 131_072
    matrix_side: int = 8192
    samples: int = 15
    # A kernel takes its weights in turn from copies of this size in all, beyond any L2 cache.
    rotated_bytes: int = 2**30
    reply_tokens: int = 128
    # The engine's. Without a size, it takes the rest of the card as a server does.
    cache_bytes: int | None = None

    @classmethod
    def of(cls, options):
        shape = LagunaShape(layers=options.layers or layers_that_fit())
        shape = replace(
            shape,
            dense_coding=BF16 if options.dense_precision == "checkpoint" else shape.dense_coding,
            expert_coding=shape.expert_coding._replace(w4a4=options.w4a4),
        )
        return cls(shape=shape, w4a4=options.w4a4, enforce_eager=options.enforce_eager)

    def start(self, results):
        backend = create_backend("cuda", w4a4=self.w4a4, enforce_eager=self.enforce_eager)
        ceilings = measure_ceilings(backend, self.matrix_side)
        results("card", backend=backend.description, torch=torch.__version__, **ceilings._asdict())
        return backend, ceilings

    def write_checkpoints(self, folder):
        """Four layers of Laguna-S in its real layout, and a drafter for them."""
        target = laguna_files.write_slice(folder / "target")
        config = laguna_files.target_config(laguna_files.REVISIONS[0], 4, 8192)
        drafter = laguna_files.write_random_drafter(
            folder / "drafter", config, layers=2, variant="laguna"
        )
        return target, drafter


def layers_that_fit():
    available = device_memory(open_device(0).place).available_bytes
    return min(max((available - OTHER_BYTES) // LAYER_BYTES, 2), LagunaShape.layers)


def kernels(setup, results):
    compare_kernels(setup, *setup.start(results), results)


def rounds(setup, results):
    backend, ceilings = setup.start(results)
    check_logits(setup, backend, results)
    model = RandomLaguna(backend, setup.shape, setup.depth + DRAFT_BLOCK, setup.prompt)
    timer = Timer(model, ceilings, Stopwatch(backend, setup.samples))

    def report(timing):
        results(
            f"{setup.shape.layers} layers, {timing.step}",
            ms=1e3 * timing.seconds,
            floor_ms=1e3 * timing.floor_seconds,
            share_of_peak=timing.floor_seconds / timing.seconds,
        )

    with torch.inference_mode():
        slowly = Stopwatch(backend, min(setup.samples, 3))
        report(replace(timer, watch=slowly).prefill(setup.prompt))
        for position in (setup.prompt, setup.depth):
            for rows in ROW_COUNTS:
                report(timer.round(rows, position, logits=True))
        report(timer.draft(setup.prompt))


def bf16_experts(setup, results):
    """As in the last layers of the 99.7 GB revision, which has a BF16 cache too."""
    layers = min(setup.shape.layers, BF16_LAYERS)
    changes = {"dense_layers": 0, "expert_coding": BF16, "cache_dtype": torch.bfloat16}
    rounds(
        replace(setup, shape=replace(setup.shape, layers=layers, **changes), w4a4=False), results
    )


def check_logits(setup, backend, results):
    """One period of layers and the drafter against the reference, as a prefill and as rounds.

    The bias fixes the routing. Among 256 random experts, rounding would change it for most rows.
    """
    layers = min(setup.shape.layers, LAYER_PERIOD)
    shape = replace(setup.shape, layers=layers, draft_layers=1, bias_spread=1e4)
    count = min(setup.prompt, shape.window + 128)
    tokens = random.Random(0).choices(range(shape.vocabulary), k=count)
    sides = []
    for each in (backend, ReferenceBackend(backend.device)):
        model = RandomLaguna(each, shape, count + DRAFT_BLOCK, max(count, DRAFT_BLOCK))
        with torch.inference_mode():
            logits = {"a prefill": model.round(0, tokens, count).cpu()}
            for rows in (1, 8):
                logits[f"{rows} row(s)"] = model.round(count - rows, tokens[-rows:], rows).cpu()
            sides.append(logits | {"a draft": model.draft(count).cpu()})
        del model
    slack = W4A4_FACTOR if setup.w4a4 else 1
    for (name, found), expected in zip(sides[0].items(), sides[1].values(), strict=True):
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
        typical, worst = float(errors.median()), float(errors.max())
        results(f"logit error in {name}", median=typical, worst=worst)
        # A round is judged with the prefill, whose last rows it must equal.
        if name.endswith("row(s)") and not setup.w4a4:
            if not torch.equal(found, sides[0]["a prefill"][-len(found) :]):
                raise WrongResultError(f"the logits of {name} are not those of the prefill")
        elif not (typical <= MEDIAN_ERROR * slack and worst <= min(WORST_ERROR * slack, 0.8)):
            raise WrongResultError(f"the logits of {name} differ from the reference's")


STAGES = {
    "kernels": kernels,
    "rounds": rounds,
    "bf16-experts": bf16_experts,
    "engine": check_engine,
}
