"""AWQ, GPTQ, AutoRound and compressed-tensors with zero points."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from leadout.backends.checking.samples import Samples
from leadout.backends.coding import Coding
from leadout.backends.cpu import memory as cpu_memory
from leadout.backends.cuda import memory as cuda_memory
from leadout.backends.mlx.memory import MlxMemory
from leadout.checkpoints.locate import locate
from leadout.cli.main import main
from leadout.errors import CheckpointError, UnsupportedTypeError
from leadout.models.describe import describe_model
from leadout.models.precision import matrices
from leadout.quant.bits import pack_bits, unpack_bits
from leadout.quant.formats import AFFINE_BITS, AFFINE_GROUPS
from support import foreign, tiny
from support.rig import BACKENDS, KERNELS, Rig, make_backend, relative_error, worst_error

WIDTHS = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    widths = WIDTHS | {"shared_expert_intermediate_size": 128, "num_experts": 3, "head_dim": 64}
    return tiny.write_model(folder, "laguna", **widths)


@pytest.fixture
def model(source, tmp_path):
    return shutil.copytree(source, tmp_path / "model")


def quantized(folder):
    layout = describe_model(locate(str(folder)))
    return {
        f"{matrix.values.name.rpartition('.')[0]}.weight": matrix
        for matrix, _ in matrices(layout)
        if matrix.is_quantized
    }


@given(bits=st.integers(1, 8), seed=st.integers(0, 99))
def test_streams_of_bits(bits, seed):
    codes = torch.randint(2**bits, (3, 32), generator=torch.Generator().manual_seed(seed))
    stream = foreign.words(codes, bits).view(torch.uint8)
    assert torch.equal(pack_bits(codes.byte(), bits), stream)
    assert torch.equal(unpack_bits(stream, bits), codes.byte())


@pytest.mark.parametrize(
    ("packing", "options"),
    [
        ("awq", {"group": 128}),
        ("awq", {"settings": {"quant_method": "auto-round", "packing_format": "auto_round:awq"}}),
        *(("gptq", {"bits": bits, "group": 64}) for bits in (2, 3, 4, 8)),
        ("gptq", {"group": -1, "settings": {"desc_act": True}}),
        ("gptq", {"settings": {"quant_method": "auto-round"}}),
        ("gptq_v2", {"dtype": torch.bfloat16}),
        ("gptq_v2", {"bits": 7, "group": 128}),
        ("gptq_v2", {"settings": {"quant_method": "auto-round", "packing_format": "auto_round"}}),
        *(("compressed", {"bits": bits, "dtype": torch.bfloat16}) for bits in (3, 4, 8)),
    ],
    ids=str,
)
def test_the_weights_are_exactly_the_files_and_stay_packed(model, packing, options):
    exact = foreign.to_zero_points(model, packing, **options)
    stored = quantized(model)
    assert stored.keys() == exact.keys()
    for name, matrix in stored.items():
        assert torch.equal(matrix.read().dequantize(), exact[name])
        assert torch.equal(matrix.rows(1, 4).rows(1, 3).read().dequantize(), exact[name][2:4])
        assert matrix.read().nbytes == matrix.memory_bytes
    wide = stored["model.layers.0.mlp.down_proj.weight"]
    backends = [cpu_memory, cuda_memory, *[MlxMemory(2)] * (wide.group == 128 > 7 > wide.bits)]
    assert max(each.matrix_bytes(wide, None, 1) for each in backends) <= 1.15 * wide.nbytes


def test_awq_as_mlx_lm_reads_it(model):
    mx = pytest.importorskip("mlx.core")
    from mlx_lm.utils import _transform_awq_weights

    foreign.to_zero_points(model, "awq", dtype=torch.float32)
    tensors = mx.load(str(model / "model.safetensors"))
    theirs = _transform_awq_weights(tensors, {"bits": 4, "group_size": 32})[0]
    for name, matrix in quantized(model).items():
        parts = (theirs[name.replace("weight", part)] for part in ("weight", "scales", "biases"))
        expected = torch.from_numpy(np.array(mx.dequantize(*parts, 32, 4)))
        assert relative_error(matrix.read().dequantize(), expected) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_logits_match_transformers_on_the_same_weights(source, model, tmp_path, dtype):
    exact = foreign.to_zero_points(model, "gptq", bits=3, group=64, dtype=dtype)
    widened, tokens = shutil.copytree(source, tmp_path / "widened"), tiny.random_tokens(60)
    tiny.edit_tensors(widened, lambda tensors: tensors.update(exact))
    with torch.no_grad():
        expected = tiny.judge(widened)(torch.tensor([tokens])).logits[0]
    for backend in BACKENDS:
        cache_dtype, tolerance = (
            (torch.bfloat16, 0.06) if backend in KERNELS else (torch.float32, 1e-4)
        )
        assert (
            worst_error(Rig(model, backend, cache_dtype=cache_dtype).logits(tokens), expected)
            < tolerance
        )


@pytest.mark.parametrize("name", [*KERNELS, "mlx", "mlx-bf16"])
@pytest.mark.parametrize("bits", AFFINE_BITS)
def test_each_back_end_holds_exactly_the_weights(name, bits):
    backend, tokens = make_backend(name), torch.arange(40, dtype=torch.int32)
    for group in AFFINE_GROUPS:
        for dtype in (torch.bfloat16, torch.float16):
            for offsets in (True, False):
                matrix = Samples().matrix(Coding(f"affine{bits}", group, dtype, offsets), 40, 384)
                (embed, project), weights = backend.tied(matrix), matrix.dequantize()
                rows = torch.as_tensor(embed(tokens, 1.0))
                assert (rows - weights).abs().max() <= 2e-7 * weights.abs().max()
                inputs = Samples().normal(20, 384)
                whole = project(inputs).clone()
                assert relative_error(whole, inputs @ weights.T) < 0.02
                if name in KERNELS:
                    assert all(torch.equal(project(inputs[:n]), whole[:n]) for n in range(1, 6))


def test_a_rank_may_cut_a_group():
    matrix = Samples().matrix(Coding("affine3", 128, torch.bfloat16, True), 8, 256)
    part = matrix.part(slice(2, 6), slice(64, 160))
    assert part.group == 32 and torch.equal(part.dequantize(), matrix.dequantize()[2:6, 64:160])


def reorder(tensors):
    name = next(name for name in tensors if name.endswith("g_idx"))
    tensors[name] = tensors[name].flip(0)


def add_bias(tensors):
    tensors[next(name for name in tensors if name.endswith("_proj.bias"))][1] = 0.5


def index_groups(tensors):
    tensors["model.layers.0.self_attn.q_proj.weight_g_idx"] = torch.arange(128).int() % 4


@pytest.mark.parametrize(
    ("packing", "options", "edit", "cause", "is_in_headers"),
    [
        ("gptq", {"settings": {"desc_act": True}}, None, "desc_act or actorder", True),
        ("gptq", {}, reorder, "g_idx in .* reorders the inputs", False),
        ("gptq", {}, add_bias, "is a linear bias", False),
        ("compressed", {}, index_groups, "weight_g_idx in .* reorders the inputs", True),
        ("gptq", {"group": 16}, None, "equal groups of a multiple of 32", True),
        ("gptq", {"settings": {"checkpoint_format": "marlin"}}, None, "'marlin'", True),
        ("awq", {"settings": {"version": "gemv"}}, None, "version = 'gemv'", True),
        ("awq", {"settings": {"quant_method": "exl3"}}, None, "quant_method = 'exl3'", True),
        (
            "awq",
            {"settings": {"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}},
            None,
            "INT4_AWQ",
            True,
        ),
    ],
)
def test_what_we_lack_is_unsupported_and_never_damaged(
    model, capsys, packing, options, edit, cause, is_in_headers
):
    foreign.to_zero_points(model, packing, **options)
    tiny.edit_tensors(model, edit or (lambda tensors: None))
    with pytest.raises(UnsupportedTypeError, match=f"{cause}.* is not supported|{cause}, which"):
        Rig(model)
    assert main(["doctor", "--json", str(model)]) == is_in_headers
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert {found["code"] for found in findings} == ({"unsupported"} if is_in_headers else set())


def test_a_scale_that_is_not_finite_and_a_missing_config(model, capsys):
    foreign.to_zero_points(model, "awq")
    name = "model.layers.0.mlp.up_proj.scales"
    tiny.edit_tensors(model, lambda tensors: tensors[name][1, 2].fill_(torch.inf))
    with pytest.raises(CheckpointError, match=f"{name} in .* is not finite"):
        Rig(model)
    assert main(["doctor", str(model)]) == 1 and name in capsys.readouterr().out
    tiny.edit_config(model, quantization_config=None)
    with pytest.raises(CheckpointError, match="whether AWQ or GPTQ packed it"):
        Rig(model)


@pytest.mark.parametrize("packing", ["awq", "gptq", "compressed"])
def test_doctor_fit_and_diff(source, model, tmp_path, capsys, packing):
    def report(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    foreign.to_zero_points(model, packing, group=64)
    assert report("doctor", model)["findings"] == []
    assert "affine4_g64" in {each["loaded_as"] for each in report("fit", model)["weights"]}
    (text := tmp_path / "text").write_text("abc def " * 30)
    assert 0 < report("diff", source, model, "--text", text)["text"]["kl"] < 0.5
    stored = load_file(model / "model.safetensors")
    assert report("diff", model, model)["same_tensors"] == len(stored)
