"""What each format costs on real Granite, and how close the kernels are to the reference."""

import torch
import transformers

from benchmarks.models import encode
from benchmarks.tables import print_table
from leadout.models.precision import Conversion
from support.harness import code, granite_folder, prose
from support.rig import FP8, KERNELS, Rig, mean_kl

TOKENS_EACH = 1000
NVFP4 = Conversion("nvfp4", "8bit")
FORMATS = {
    "As stored (BF16)": (Conversion(), torch.bfloat16),
    "int8 KV": (Conversion(), torch.int8),
    "FP8 KV": (Conversion(), FP8),
    "8-bit dense": (Conversion(dense="8bit"), torch.bfloat16),
    "NVFP4 experts": (Conversion("nvfp4"), torch.bfloat16),
    "NVFP4 experts, 8-bit dense": (NVFP4, torch.bfloat16),
    "NVFP4 experts, 8-bit dense, int8 KV": (NVFP4, torch.int8),
    "NVFP4 experts, 6-bit dense": (Conversion("nvfp4", "6bit"), torch.bfloat16),
    "NVFP4 experts, 5-bit dense": (Conversion("nvfp4", "5bit"), torch.bfloat16),
    "All NVFP4": (Conversion("nvfp4", "nvfp4"), torch.bfloat16),
}


def sample_texts(folder):
    return [encode(folder, text)[:TOKENS_EACH] for text in (prose(), code())]


def logits_of(folder, texts, backend, conversion, cache_dtype=torch.bfloat16):
    rig = Rig(folder, backend, conversion=conversion, cache_dtype=cache_dtype, length=TOKENS_EACH)
    return torch.cat([rig.logits(tokens) for tokens in texts])


def compare(logits, reference, texts):
    following = torch.tensor([[*tokens[1:], -100] for tokens in texts]).flatten()
    perplexity = torch.nn.functional.cross_entropy(logits, following).exp()
    agreement = (logits.argmax(-1) == reference.argmax(-1)).float().mean()
    return f"{mean_kl(logits, reference):.4f}", f"{agreement:.1%}", f"{perplexity:.3f}"


def format_rows(folder, texts):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    original = torch.cat([model(torch.tensor([tokens])).logits[0] for tokens in texts])
    del model
    yield "transformers, FP32", *compare(original, original, texts)
    for name, setup in FORMATS.items():
        yield name, *compare(logits_of(folder, texts, KERNELS[0], *setup), original, texts)


def kernel_rows(folder, texts):
    reference = logits_of(folder, texts, "reference", NVFP4)
    yield "reference", *compare(reference, reference, texts)
    for kernels in KERNELS[:-1] or KERNELS:
        yield kernels, *compare(logits_of(folder, texts, kernels, NVFP4), reference, texts)


def cache_rows(folder, lengths=(2000, 8000), stretch=500):
    """Over the whole text, and over its last stretch, where the context is longest."""
    tokens = encode(folder, prose() + code())
    dtypes = torch.bfloat16, torch.int8, FP8
    rigs = [
        Rig(folder, KERNELS[0], cache_dtype=each, length=lengths[-1], slots=1) for each in dtypes
    ]
    distances = []
    for start in range(0, lengths[-1], stretch):
        exact, *others = (rig.logits(tokens[start : start + stretch], start=start) for rig in rigs)
        distances.append([mean_kl(logits, exact) for logits in others])
        if start + stretch in lengths:
            columns = zip(*distances, strict=True)
            yield start + stretch, *(f"{sum(kl) / len(kl):.4f} ({kl[-1]:.4f})" for kl in columns)


@torch.inference_mode()
def main(parser, words):
    parser.parse_args(words)
    folder = granite_folder()
    texts, columns = sample_texts(folder), ["Mean KL", "Same top token", "Perplexity"]
    print_table("Against transformers", ["Weights and cache", *columns], format_rows(folder, texts))
    title = "Mean KL from the BF16 cache (and over the last 500 tokens)"
    print_table(title, ["Tokens", "int8", "FP8"], cache_rows(folder))
    print_table(
        "Against the reference back end, on NVFP4 experts and 8-bit dense weights",
        ["Kernels", *columns],
        kernel_rows(folder, texts),
    )
