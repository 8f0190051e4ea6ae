"""Qwen3.5's family: a GGUF file to time, and tiny models against llama.cpp.

`slice` writes eight random layers of Qwen3.6-35B-A3B at full width, with the types of unsloth's
UD-Q4_K_M. Granite's tokenizer gives it a fifth of the vocabulary, as it has a fifth of the layers.
`logits` needs the `peer` extra.
"""

import json
import tempfile
from pathlib import Path

import torch
from gguf import TokenType

from benchmarks.accuracy.gguf_logits import our_logits, peer_logits
from benchmarks.models import Bench, granite_tokenizer
from benchmarks.speed import rounds
from benchmarks.tables import print_table
from support import mtp, qwen_files, tiny
from support.rig import KERNELS, worst_error

TABLES = {name: f"benchmarks.qwen:{name}_table" for name in ("slice", "rounds", "logits")}
LAYERS, VOCABULARY = 8, 248_320 // 5
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>"]
TAGS = [f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer_keys():
    stored = json.loads(granite_tokenizer()[0].inner.to_str())["model"]
    tokens = sorted(stored["vocab"], key=stored["vocab"].get)
    kinds = dict.fromkeys(tokens, TokenType.NORMAL) | dict.fromkeys(TAGS, TokenType.USER_DEFINED)
    kinds |= dict.fromkeys(CONTROL_TOKENS, TokenType.CONTROL)
    kinds |= {f"[PAD{index}]": TokenType.UNUSED for index in range(len(kinds), VOCABULARY)}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": list(kinds),
        "tokenizer.ggml.token_type": list(map(int, kinds.values())),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in stored["merges"]],
        "tokenizer.ggml.eos_token_id": list(kinds).index(CONTROL_TOKENS[1]),
        "tokenizer.chat_template": TEMPLATE,
    }


def slice_file(bench):
    if not (path := bench.work_folder / "qwen-slice.gguf").exists():
        partial = path.with_suffix(".partial")
        qwen_files.write_gguf(partial, tokenizer_keys(), LAYERS, VOCABULARY, random=True)
        partial.rename(path)
    return path


def slice_table(bench):
    print(f"The slice is {slice_file(bench)}.")


def rounds_table(bench):
    rounds.print_rounds("Rounds", bench, {"Qwen slice": (slice_file(bench), "slice")})


def logit_rows(bench):
    from benchmarks.peer import prepare

    texts = [tiny.random_tokens(500)]
    for family in tiny.RECURRENT_FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            tiny.choose_every_expert(mtp.random_head(family, vocab_size=320).save(Path(folder)))
            path = prepare(Path(folder), Path(bench.work_folder), "f32")
            judged = tiny.judge(folder)(torch.tensor(texts)).logits[0]
        exact = our_logits(path, texts, "reference", torch.float32)
        ours, theirs = our_logits(path, texts, KERNELS[0], torch.bfloat16), peer_logits(path, texts)
        pairs = (exact, judged), (exact, theirs), (ours, theirs)
        yield family, *(f"{worst_error(*pair):.1e}" for pair in pairs)


@torch.inference_mode()
def logits_table(bench):
    print_table(
        "The worst relative error of 500 rows, on a file from llama.cpp's converter",
        ["Family", "Reference from transformers", "Reference from llama.cpp", "CPU from llama.cpp"],
        list(logit_rows(bench)),
    )


def main(parser, words):
    Bench(parser, words, TABLES).print_tables()
