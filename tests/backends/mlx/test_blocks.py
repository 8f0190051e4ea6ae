"""Products and attention against the reference, in FP32 and in the BF16 that Metal runs."""

import random

import gguf
import numpy as np
import pytest
import torch

pytest.importorskip("mlx.core")

import mlx.core as mx

from leadout.backends.batch import Segment
from leadout.backends.checking.kinds import MlpKind
from leadout.backends.checking.samples import Samples
from leadout.backends.coding import Coding
from leadout.backends.interface import Routing
from leadout.backends.mlx.formats import FORMS
from leadout.backends.mlx.weights import Weights
from leadout.backends.paging import PAGE_TOKENS
from leadout.models.precision import Conversion
from leadout.quant.formats import GGML_FORMATS, KEPT_FORMATS
from leadout.quant.matrices import GgmlMatrix
from support import ggufs, gpu_blocks, tiny
from support.ggufs import random_blocks
from support.gpu_blocks import added
from support.mlx_backend import to_torch
from support.rig import FP8, Rig, make_backend, relative_error, worst_error

PRECISIONS = [("mlx", 1e-5), ("mlx-bf16", 0.012)]


@pytest.mark.parametrize(("name", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("kind", sorted(FORMS.keys() & GGML_FORMATS.keys() - {"nvfp4"}))
def test_ggml_types_match_the_gguf_package(kind, name, tolerance):
    type = gguf.GGMLQuantizationType[kind.upper()]
    if kind in KEPT_FORMATS:
        blocks = random_blocks(type, (40, 512), np.random.default_rng(0))
    else:
        blocks = gguf.quantize(Samples().normal(40, 512).numpy(), type)
    expected = torch.from_numpy(gguf.dequantize(blocks, type))
    matrix = GgmlMatrix(kind, torch.from_numpy(blocks))
    matrix = matrix if kind in KEPT_FORMATS else matrix.widened()
    embed, project = make_backend(name).tied(matrix)
    rows, tokens = Samples().normal(5, 512), torch.tensor([39, 0, 7], dtype=torch.int32)
    assert relative_error(project(rows, 0.5), rows @ expected.T / 2) < tolerance
    assert relative_error(to_torch(embed(tokens, 2.0)), 2 * expected[tokens]) < tolerance
    held = sum(part.nbytes for part in Weights.of(matrix, mx.bfloat16).parts)
    assert held == FORMS[kind].nbytes(expected.numel(), 2) <= 1.22 * blocks.nbytes


@pytest.mark.parametrize(("name", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("rows", [1, 31, 32])
@pytest.mark.parametrize(
    "codings",
    [
        (gpu_blocks.NVFP4,) * 3,
        (gpu_blocks.INT8, Coding("int4", 32, torch.float16), Coding("int4", 32, offsets=True)),
        (Coding("q4_k"), Coding("mxfp4"), Coding("q6_k")),
        (
            Coding("affine3", 64, torch.bfloat16, True),
            Coding("fp8", 32, torch.float8_e8m0fnu),
            Coding("affine4", 128, torch.float16),
        ),
    ],
)
def test_experts_sorted_and_not_each_with_its_own_factor(codings, rows, name, tolerance):
    class Unequal(Samples):
        def matrix(self, *arguments):
            matrix = super().matrix(*arguments)
            if hasattr(matrix, "scale"):
                object.__setattr__(matrix, "scale", matrix.scale * self._random.uniform(0.5, 2))
            return matrix

    routing = Routing(top_k=2, score="sigmoid", normalize=True, scale=2.5)
    kind = MlpKind(256, codings, (routing, gpu_blocks.BF16, codings))
    hidden, backends = kind.clear_rows(rows), [make_backend(each) for each in (name, "reference")]
    found, expected = (added(each, kind.build(each, Unequal()), hidden) for each in backends)
    assert worst_error(found, expected) < 2 * tolerance
    assert backends[0].experts_read == backends[1].experts_read


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("mlx", torch.float32, 1e-4),
        ("mlx", FP8, 0.2),
        ("mlx-bf16", torch.bfloat16, 0.04),
        ("mlx-bf16", torch.int8, 0.05),
    ],
)
def test_sequences_of_any_lengths_that_share_a_prefix(name, dtype, tolerance, window, causal, seed):
    rng, samples = random.Random(seed), Samples(seed=seed)
    bind = gpu_blocks.attention(samples, kv_heads=2, group=6, window=window, causal=causal)
    table = torch.tensor(rng.sample(range(42), 42)).view(3, 14)
    table[1, :2], table[2, :1] = table[0, :2], table[0, :1]
    ours, reference = make_backend(name), make_backend("reference")
    blocks = bind(ours, dtype, table, 42), bind(reference, torch.float32, table, 42)
    lengths = [0, 2 * PAGE_TOKENS, PAGE_TOKENS]
    for counts in [[270, 0, 0], *(rng.choices([0, 1, 1, 4, 7, 12, 33], k=3) for _ in range(5))]:
        spans, total = [], 0
        for slot, count in enumerate(counts):
            spans += [[total, count, lengths[slot], slot]] if count else []
            total, lengths[slot] = total + count, lengths[slot] + count
        if spans:
            hidden = samples.normal(total, gpu_blocks.WIDTH)
            found = added(ours, blocks[0], hidden, *spans)
            assert worst_error(found, added(reference, blocks[1], hidden, *spans)) < tolerance


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_in_bf16_with_quantised_weights(unrouted_model, family):
    tokens, options = tiny.random_tokens(100), {"conversion": Conversion("nvfp4", "8bit")}
    found = Rig(unrouted_model(family), "mlx-bf16", **options).logits(tokens, 45)
    expected = Rig(unrouted_model(family), **options).logits(tokens)
    assert worst_error(found, expected) < 0.05


@pytest.mark.parametrize("family", ["laguna", "granitemoe"])
def test_a_gguf_file_of_all_the_types_that_fit(tmp_path, family):
    kinds = [gguf.GGMLQuantizationType[name.upper()] for name in FORMS.keys() & GGML_FORMATS]
    path, tokens = ggufs.convert(tmp_path, family, sorted(kinds)), tiny.random_tokens(50)
    found, expected = (
        Rig(path, name, cache_dtype=torch.float32).logits(tokens) for name in ("mlx", "reference")
    )
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.int8, FP8])
def test_a_row_that_is_not_finite_spoils_its_spans_end_and_no_other(tmp_path, cache_dtype):
    tiny.edit_tensors(
        tiny.write_model(tmp_path), lambda all: all["model.embed_tokens.weight"][2].fill_(torch.nan)
    )
    rig, sound = Rig(tmp_path, "mlx", cache_dtype=cache_dtype), tiny.random_tokens(60)
    logits = rig.round(Segment(0, 0, [5, 2, *sound], 1), Segment(1, 0, sound, 1))
    assert logits[0].isnan().all() and logits[1].isfinite().all()
    assert rig.logits(sound[:1]).isfinite().all()  # on the pages that the fault has been in
