"""Finding, writing and loading the models that the benchmarks run."""

import json
import pkgutil
import random
from pathlib import Path

import tokenizers
from huggingface_hub import snapshot_download

import leadout
from benchmarks.tables import count, parse_with_tables
from leadout.checkpoints.tokenizer import Tokenizer
from support.harness import GRANITE, code, granite_folder, prose
from support.laguna_files import write_random_drafter, write_slice

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORK_FOLDER = Path("build/benchmarks")
PLAIN = {"method": "none"}


def load(model, **options):
    return leadout.load(model, **{"max_model_len": 2048, "speculative_config": PLAIN} | options)


def load_granite(**options):
    return load(granite_folder(), quantization="nvfp4", **options)


def encode(folder, text):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.encode(text, add_special_tokens=False).ids


def granite_tokenizer(template=None):
    """With the control tokens of the checkpoint in the folder `template`, and that folder."""
    granite = Path(snapshot_download(GRANITE, allow_patterns=["tokenizer*.json"]))
    folder, inner = template or granite, Tokenizer.load(granite).inner
    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    inner.add_tokens([tokenizers.AddedToken(**each) for each in added.values()])
    return Tokenizer(inner), folder


def random_drafter(folder, target, layers, variant="generic"):
    config = json.loads((target / "config.json").read_text())
    return str(write_random_drafter(folder, config, layers=layers, variant=variant))


class Bench:
    """The two models: "granite", and "slice", four random layers of Laguna-S at full width."""

    MODELS = ("granite", "slice")

    def __init__(self, parser, words, tables):
        """`tables` name functions of a bench, which are imported late: some need llama.cpp."""
        parser.add_argument("--threads", type=count, default=2)
        parser.add_argument("--model", choices=self.MODELS, help="only its rows")
        parser.add_argument("--work-folder", type=Path, default=WORK_FOLDER)
        options = parse_with_tables(parser, words, tables)
        self.models = [options.model] if options.model else self.MODELS
        self.threads, self.work_folder = options.threads, options.work_folder
        self._tables = [tables[name] for name in options.tables]

    def print_tables(self):
        print(f"{self.threads} threads")
        self.work_folder.mkdir(parents=True, exist_ok=True)
        for table in list(map(pkgutil.resolve_name, self._tables)):
            table(self)

    def folder(self, model):
        if model == "granite":
            return granite_folder()
        folder = self.work_folder / model
        return folder if folder.exists() else write_slice(folder)

    def tokens(self, model, length):
        """Real text for the real model. The slice's weights route any tokens evenly."""
        if model == "slice":
            return random.Random(0).choices(range(100, 8192), k=length)
        return encode(self.folder(model), prose() + code())[:length]

    def load(self, model, gguf=None, **options):
        """With NVFP4 experts, which the slice has already, or as its `gguf` file stores it."""
        defaults = {"kv_cache_dtype": "bfloat16", "threads": self.threads}
        if gguf:
            defaults["dense_precision"] = "checkpoint"
        elif model == "granite":
            defaults["quantization"] = "nvfp4"
        return load(gguf or self.folder(model), **defaults | options)
