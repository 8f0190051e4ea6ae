"""The stages of `gpu.py` that measure. Each takes a `Setup`, and a function for its results."""

import os
import queue
import random
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch

from gpu_kernels import compare_kernels
from leadout.backends.cuda.device import open_device
from leadout.backends.device_memory import device_memory
from leadout.backends.reference.backend import ReferenceBackend
from leadout.backends.select import create_backend
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.engine.interface import Request
from leadout.loader.load import load_engine
from leadout.sampling.params import SamplingParams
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
LOGPROB_ERROR = 0.3
BF16_LAYERS = 8
# A layer with its cache, and all else: the ends, the drafter and a prefill's temporaries.
LAYER_BYTES, OTHER_BYTES = 1_550_000_000, 8 * 10**9
SAMPLERS = {
    "greedy": {"temperature": 0},
    "top-k 20": {"temperature": 1, "top_k": 20},
    "top-p and penalties": {"top_k": 0, "top_p": 0.95, "repetition_penalty": 1.1},
    "20 log-probabilities": {"logprobs": 20},
}


class WrongResultError(Exception):
    pass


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


def engine(setup, results):
    """The real loader, engine and sampler, from files that are not in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        target, drafter = setup.write_checkpoints(Path(folder))
        drafting = {"model": str(drafter), "adaptive": False, "num_speculative_tokens": 7}
        prompt = random.Random(0).choices(range(100, 256), k=setup.prompt)
        replies = {}
        for name, speculative in [("plain", {"method": "none"}), ("7 drafts", drafting)]:
            running = load_timed(setup, name, target, speculative, results)
            try:
                replies[name] = [
                    ask_timed(running, prompt, f"{name}, {sampler}", setup, options, results)
                    for sampler, options in SAMPLERS.items()
                ]
                short = ask(running, prompt[:64], 1, SAMPLERS["20 log-probabilities"])
            finally:
                running.close()
        if replies["plain"] != replies["7 drafts"] and not setup.w4a4:
            raise WrongResultError("speculation changed a reply")
        reference = load(setup, target, {"method": "none"}, backend="reference")
        try:
            expected = ask(reference, prompt[:64], 1, SAMPLERS["20 log-probabilities"])
        finally:
            reference.close()
    found, expected = (dict(updates[0][1].tokens[0].logprobs.top) for updates in (short, expected))
    error = median(abs(found.get(token, -1e9) - value) for token, value in expected.items())
    results("error of the 20 highest log-probabilities", median=error)
    if not error <= LOGPROB_ERROR:
        raise WrongResultError("the engine's log-probabilities differ from the reference's")


def load(setup, target, speculative, progress=None, **options):
    options = EngineOptions(
        model=str(target),
        speculative=SpeculativeConfig.parse(speculative),
        max_model_len=setup.prompt + setup.reply_tokens,
        dense_precision="checkpoint" if setup.shape.dense_coding == BF16 else "8bit",
        **options,
    )
    running = load_engine(options, progress)
    if running.info.slow_tier:
        running.close()
        raise WrongResultError("the engine offloads experts; stop other programs on the GPU")
    return running


def load_timed(setup, name, target, speculative, results):
    """The first start includes compiling, and every start the self-check."""
    for path in target.parent.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    marks, started = [], time.perf_counter()
    running = load(
        setup,
        target,
        speculative,
        lambda done, total: marks.append((time.perf_counter(), done)),
        backend="cuda",
        enforce_eager=setup.enforce_eager,
        activation_precision="nvfp4" if setup.w4a4 else "auto",
    )
    # The best tenth of the reads has no check in it, and is what a whole model's experts see.
    pairs = zip(marks, marks[max(len(marks) // 10, 1) :], strict=False)
    steady = max((later[1] - early[1]) / (later[0] - early[0]) for early, later in pairs)
    seconds = time.perf_counter() - started
    results(f"start, {name}", seconds=seconds, gb=marks[-1][1] / 1e9, best_gb_a_second=steady / 1e9)
    return running


def ask(running, prompt, tokens, options):
    """Each update, with the seconds after which it came."""
    params = SamplingParams(max_tokens=tokens, seed=0, ignore_eos=True, **options)
    inbox, updates, started = queue.SimpleQueue(), [], time.perf_counter()
    request = Request(prompt=prompt, params=params, reuse_cached_prefix=False)
    running.submit(request, lambda update: inbox.put((time.perf_counter() - started, update)))
    while not updates or not updates[-1][1].finish:
        updates.append(inbox.get())
        if isinstance(updates[-1][1], Exception):
            raise updates[-1][1]
    return updates


def ask_timed(running, prompt, name, setup, options, results):
    updates = ask(running, prompt, setup.reply_tokens, options)
    (first, _), (last, _) = updates[0], updates[-1]
    round_ms = 1e3 * (last - first) / max(len(updates) - 1, 1)
    results(name, prefill_tokens_a_second=len(prompt) / first, round_ms=round_ms)
    return [(token.id, token.logprobs) for _, update in updates for token in update.tokens]


STAGES = {"kernels": kernels, "rounds": rounds, "bf16-experts": bf16_experts, "engine": engine}
