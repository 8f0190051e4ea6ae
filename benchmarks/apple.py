"""The mlx back end's accuracy on SmolLM2. On Linux it needs `mlx[cpu]`."""

import mlx.core as mx
import torch

from benchmarks.models import SMOLLM, encode
from benchmarks.tables import print_table
from leadout.checkpoints.locate import locate
from leadout.models.precision import Conversion
from support.harness import code, prose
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


@torch.inference_mode()
def main(parser, words):
    parser.parse_args(words)
    print(f"MLX {mx.__version__} on {mx.default_device()}")
    print_table("Against the reference back end", ["Products", "Mean KL"], accuracy_rows())
