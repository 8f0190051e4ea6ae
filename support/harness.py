"""What the benchmarks share: the model, real text, timing, and this machine's limits."""

import inspect
import math
import platform
import random
import statistics
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

from leadout.backends.paging import token_bytes
from leadout.checkpoints.locate import locate
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.engine.blocking import updates
from leadout.engine.interface import Request
from leadout.loader.load import load_engine
from leadout.models.describe import describe_model
from leadout.models.precision import Conversion, matrices
from leadout.sampling.params import SamplingParams
from support.laguna_files import write_slice

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORK_FOLDER = Path("build/benchmarks")


def granite_folder():
    source = locate(GRANITE)
    source.fetch_weights()
    return source.folder


def prose():
    """Chapters of the language reference that ships with Python."""
    return "\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types"))


def code():
    return inspect.getsource(textwrap) + inspect.getsource(statistics)


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def generate(engine, prompt, count):
    """Greedy, from a cold cache: the tokens, the seconds to the first, and those after it."""
    params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
    return run(engine, Request(prompt=prompt, params=params, reuse_cached_prefix=False))


def run(engine, request):
    tokens, times = [], [time.perf_counter()]
    for update in updates(engine, request):
        tokens += [token.id for token in update.tokens]
        times.append(time.perf_counter())
    return tokens, times[1] - times[0], times[-1] - times[1]


class MemoryProbe:
    """Read bandwidth by code that is not ours: NumPy's vector maximum over a gibibyte."""

    def __init__(self, threads):
        self._parts = np.array_split(np.ones(2**28, np.int32), threads)
        self._pool = ThreadPoolExecutor(threads)

    def bytes_per_second(self):
        seconds = [timed(lambda: list(self._pool.map(np.max, self._parts))) for _ in range(3)]
        return 2**30 / statistics.median(seconds)


class Weights:
    """What a round has to read and multiply, from the tensors' shapes."""

    def __init__(self, layout, conversion):
        def loaded_bytes(matrix, role):
            return conversion.converted_bytes(matrix, role) or matrix.memory_bytes

        self.layout = layout
        self.conversion = conversion
        every_round = [pair for pair in matrices(layout) if pair[1] != "experts"][
            1:
        ]  # no embedding
        routed = [layer.experts for layer in layout.layers if layer.experts]
        self.dense_bytes = sum(loaded_bytes(*pair) for pair in every_round)
        # The mean over the layers, whose formats may differ.
        self.expert_bytes = statistics.mean(
            sum(loaded_bytes(matrix, "experts") for matrix in experts.mlps[0]) for experts in routed
        )
        self.all_expert_bytes = len(routed) * len(routed[0].mlps) * self.expert_bytes
        chosen = len(routed) * routed[0].routing.top_k
        self.bytes_for_one_token = self.dense_bytes + chosen * self.expert_bytes
        self.dense_count = sum(math.prod(matrix.shape) for matrix, _ in every_round)
        self.chosen_count = chosen * sum(math.prod(matrix.shape) for matrix in routed[0].mlps[0])

    def cache_bytes(self, context):
        """What a token reads of an int8 cache."""
        attentions = [
            (layer.attention.key, layer.attention.settings) for layer in self.layout.layers
        ]
        return sum(
            min(context, own.window or context)
            * key.shape[0]
            // own.head_dim
            * token_bytes(torch.int8, own.head_dim)
            for key, own in attentions
        )


class Bench:
    """The two models: "granite", and "slice", four random layers of Laguna-S at full width."""

    MODELS = ("granite", "slice")

    def __init__(self, threads, work_folder, models=MODELS):
        self.models = models
        self.threads = threads
        self.work_folder = work_folder
        self.probe = MemoryProbe(threads)

    def folder(self, model):
        if model == "granite":
            return granite_folder()
        folder = self.work_folder / model
        return folder if folder.exists() else write_slice(folder)

    def tokens(self, model, count):
        """Real text for the real model. The slice's weights route any tokens evenly."""
        if model == "slice":
            return random.Random(0).choices(range(100, 8192), k=count)
        tokenizer = Tokenizer.load(self.folder(model))
        return tokenizer.encode(prose() + code(), add_special_tokens=False)[:count]

    def weights(self, model, dense="8bit", gguf=None):
        layout = describe_model(locate(str(gguf or self.folder(model))))
        return Weights(layout, Conversion.choose(layout, "nvfp4", dense))

    def engine(self, model, gguf=None, **options):
        defaults = {
            "model": str(gguf or self.folder(model)),
            "quantization": "nvfp4" if model == "granite" and not gguf else None,
            "kv_cache_dtype": "bfloat16",
            "max_model_len": 2048,
            "speculative": SpeculativeConfig(method="none"),
            "threads": self.threads,
        }
        return load_engine(EngineOptions(**defaults | options))


def median_ratio(ours, theirs):
    """Of samples that were taken in pairs, so that the machine's drift cancels."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def print_table(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
