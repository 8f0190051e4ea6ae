"""Samples of the real Laguna-S, and checkpoints of its exact layout."""

import json

import pytest
import torch

from leadout.backends.interface import Experts, Mlp, Norm, Routing
from leadout.backends.reference import ops
from leadout.checkpoints.config import Config
from leadout.checkpoints.locate import locate
from leadout.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint
from leadout.checkpoints.safetensors.headers import read_headers
from leadout.models.describe import describe_drafter, describe_model
from leadout.models.rotary import read_rotary
from leadout.quant.matrices import BlockMatrix, FloatMatrix
from leadout.speculation.pairing import paired_drafter, warn_of_bad_pair
from support import laguna_files
from support.rig import BACKENDS, KERNELS, make_backend, relative_error

ROUTING = Routing(top_k=10, score="sigmoid", normalize=True)


@pytest.fixture
def sample(laguna_data):
    def read(name, dtype, *shape):
        data = bytearray((laguna_data / f"S-2.1-NVFP4/samples/{name}.bin").read_bytes())
        return torch.frombuffer(data, dtype=dtype).view(shape)

    return read


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_real_expert(sample, backend):
    codes = sample("g1_packed", torch.uint8, 1024, 1536)
    matrix = BlockMatrix(
        "nvfp4", codes, sample("g1_scale", torch.float8_e4m3fn, 1024, 192), 1 / 11520
    )
    found = make_backend(backend).linear(matrix)(sample("g2b_x", torch.bfloat16, 6, 3072).float())
    # The kernels round activations to 8 bits.
    tolerance = 1e-5 if backend == "reference" else 0.006
    assert relative_error(found, sample("g2b_out", torch.float32, 6, 1024)) < tolerance


def test_a_real_router(sample):
    router = FloatMatrix(sample("g4_w", torch.bfloat16, 256, 3072))
    logits = ops.project(sample("g4_x", torch.float32, 54, 3072), router)
    chosen, weights = ops.route(logits, ROUTING, sample("g4_bias", torch.float32, 256))
    assert torch.equal(chosen.int(), sample("g4_sel", torch.int32, 54, 10))
    torch.testing.assert_close(weights, sample("g4_wts", torch.float32, 54, 10), atol=1e-6, rtol=0)


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_real_router_in_the_kernels(sample, kernels):
    """Expert e adds silu(|x|^2) * |x|^2 times its weight to channel e, which shows the routing."""
    row, backend = sample("g4_x", torch.float32, 54, 3072)[7:8], make_backend(kernels)
    inward = FloatMatrix(torch.nn.functional.pad(row / row.square().sum() * 30, (0, 0, 0, 31)))
    outward = torch.zeros(256, 3072, 32, dtype=torch.bfloat16)
    outward[range(256), range(256), 0] = 1
    experts = Experts(
        ROUTING,
        FloatMatrix(sample("g4_w", torch.bfloat16, 256, 3072)),
        sample("g4_bias", torch.float32, 256),
        (Mlp(inward, inward, FloatMatrix(down)) for down in outward),
    )
    identity = Norm(row.square().mean().sqrt().expand(3072), 0.0)
    block = backend.feed_forward(identity, experts, None, 1 / 30**2)
    added = (block(row.clone(), torch.zeros(1, 4, dtype=torch.int32)) - row)[0, :256]
    expected = torch.zeros(256)
    expected[sample("g4_sel", torch.int32, 54, 10)[7]] = sample("g4_wts", torch.float32, 54, 10)[7]
    torch.testing.assert_close(added, expected, atol=1e-5, rtol=0)


def test_the_real_rotary_tables(laguna_data):
    config = Config.load(laguna_data / "S-2.1")
    full, sliding = map(
        config.section("rope_parameters").section, ("full_attention", "sliding_attention")
    )
    assert read_rotary(full, config, 128).amplitude == 1.4852030263919618
    at_256k = Config({**full.values, "factor": 32.0, "attention_factor": None}, "")
    real = json.loads((laguna_data / "S-2.1-NVFP4/samples/rope_ref.json").read_text())
    for section, table in [(at_256k, real["full"]), (sliding, real["slide"])]:
        rotary = read_rotary(section, config, 128)
        assert rotary.frequencies == pytest.approx(table["inv"], rel=2e-7)
        assert rotary.amplitude == pytest.approx(table["scale"])


@pytest.mark.parametrize(
    ("revision", "tensors", "quantized_layers", "drafter_revision"),
    [("07614121", 145_153, 47, "4cdcc6e9"), ("f8fdfcdc", 126_625, 39, "b3b5921a")],
)
def test_full_size_layouts_resolve(
    tmp_path, caplog, revision, tensors, quantized_layers, drafter_revision
):
    source = locate(str(laguna_files.write_sparse_target(tmp_path / "target", revision)))
    headers = read_headers(source.folder)
    assert len(headers) == tensors
    if revision == "07614121":
        assert sum(tensor.nbytes for tensor in headers.values()) == 71_898_733_760

    # Either call refuses a tensor that is missing or unclaimed.
    layout = describe_model(source)
    drafter = describe_drafter(
        locate(str(laguna_files.write_sparse_drafter(tmp_path / "d"))), layout
    )
    assert (
        sum(layer.experts.mlps[255].down.is_nvfp4 for layer in layout.layers[1:])
        == quantized_layers
    )
    assert bool(layout.layers[0].attention.cache_scales) == (revision == "07614121")
    assert drafter.taps == [1, 10, 19, 29, 38, 47]

    named = {"speculative_config": {"method": "dflash", "model": "poolside/Laguna-S-2.1-DFlash"}}
    name, commit = paired_drafter(source, layout, named)
    assert (name, commit[:8]) == ("poolside/Laguna-S-2.1-DFlash-NVFP4", drafter_revision)
    warn_of_bad_pair(source, layout, SafetensorsCheckpoint(name, tmp_path, commit))
    assert not caplog.records
    warn_of_bad_pair(source, layout, SafetensorsCheckpoint(name, tmp_path, "72379475"))
    assert "trained for other weights" in caplog.text
