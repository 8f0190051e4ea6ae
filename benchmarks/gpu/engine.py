"""The `engine` stage: whole requests, checked and timed."""

import queue
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import torch

from benchmarks.timing import drop_from_page_cache
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.engine.interface import Request
from leadout.loader.load import load_engine
from leadout.sampling.params import SamplingParams
from leadout.tools.doctor.card.random_laguna import BF16

LOGPROB_ERROR = 0.3
HELD = ("weights", "drafter", "cache")
PLAIN = {"method": "none"}
SAMPLERS = {
    "greedy": {"temperature": 0},
    "top-k 20": {"temperature": 1, "top_k": 20},
    "top-p and penalties": {"top_k": 0, "top_p": 0.95, "repetition_penalty": 1.1},
    "20 log-probabilities": {"logprobs": 20},
}


class WrongResultError(Exception):
    pass


def check_engine(setup, results):
    """The real loader, engine and sampler, from files that are not in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        target, drafter = setup.write_checkpoints(Path(folder))
        drafting = {"model": str(drafter), "adaptive": False, "num_speculative_tokens": 7}
        prompt = random.Random(0).choices(range(100, 256), k=setup.prompt)
        variants = {"plain": (PLAIN, {}), "7 drafts": (drafting, {})}
        if not torch.cuda.get_device_properties(0).is_integrated:
            variants["offloaded"] = PLAIN, {"n_cpu_moe": 2}
        replies = {}
        for name, (speculative, options) in variants.items():
            with closing(load_timed(setup, name, target, speculative, options, results)) as running:
                ask(running, prompt, 2, SAMPLERS["greedy"])  # the pacer learns the card's speed
                replies[name] = [
                    ask_timed(running, prompt, f"{name}, {sampler}", setup, params, results)
                    for sampler, params in SAMPLERS.items()
                ]
                short = ask(running, prompt[:64], 1, SAMPLERS["20 log-probabilities"])
                check_memory(name, running, results)
            if replies[name] != replies["plain"] and not setup.w4a4:
                raise WrongResultError(f"the replies of `{name}` are not those of `plain`")
        with closing(load(setup, target, PLAIN, backend="reference")) as reference:
            expected = ask(reference, prompt[:64], 1, SAMPLERS["20 log-probabilities"])
    found, expected = (dict(updates[0][1].tokens[0].logprobs.top) for updates in (short, expected))
    error = median(abs(found.get(token, -1e9) - value) for token, value in expected.items())
    results("error of the 20 highest log-probabilities", median=error)
    if not error <= LOGPROB_ERROR:
        raise WrongResultError("the engine's log-probabilities differ from the reference's")


def check_memory(name, running, results):
    """PyTorch's peak, and what CUDA holds besides, which includes any other program's."""
    if running.info.slow_tier and name != "offloaded":
        raise WrongResultError("the engine offloads experts; stop other programs on the GPU")
    available, total = torch.cuda.mem_get_info(0)
    plan = running.info.memory_plan
    results(
        f"memory, {name}",
        planned_workspaces_gb=plan["workspaces"] / 1e9,
        workspaces_gb=(torch.cuda.max_memory_reserved() - sum(plan.get(part, 0) for part in HELD))
        / 1e9,
        runtime_gb=(total - available - torch.cuda.memory_reserved()) / 1e9,
    )


def load(setup, target, speculative, progress=None, **options):
    options = EngineOptions(
        model=str(target),
        speculative=SpeculativeConfig.parse(speculative),
        max_model_len=setup.prompt + setup.reply_tokens,
        kv_cache_memory_bytes=setup.cache_bytes,
        dense_precision="checkpoint" if setup.shape.dense_coding == BF16 else "8bit",
        **options,
    )
    return load_engine(options, progress)


def load_timed(setup, name, target, speculative, options, results):
    """The first start includes compiling, and every start the self-check."""
    drop_from_page_cache(target.parent.rglob("*.safetensors"))
    torch.cuda.reset_peak_memory_stats()
    marks, started = [], time.perf_counter()
    running = load(
        setup,
        target,
        speculative,
        lambda done, total: marks.append((time.perf_counter(), done)),
        backend="cuda",
        enforce_eager=setup.enforce_eager,
        activation_precision="nvfp4" if setup.w4a4 else "auto",
        **options,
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
