"""macOS allows a process 256 descriptors, and a layer of Laguna has 1,536 tensors of experts."""

import os
import resource
from pathlib import Path

import gguf
import httpx
import psutil
import pytest
import torch

from leadout.checkpoints import tensors
from leadout.checkpoints.tensors import Reading, StoredTensor
from leadout.cli.main import main
from leadout.errors import CheckpointError
from support import ggufs, tiny
from support.rig import BACKENDS, FP8, KERNELS, MLX, Rig
from support.servers import server
from support.system_files import with_descriptors

SIZE = tensors._SMALLEST_MAPPING


@pytest.fixture
def stored(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(range(256)) * 300)
    return StoredTensor("w", path, torch.uint8, (SIZE,), offset=5000)


@pytest.fixture
def few_descriptors(monkeypatch):
    """Every tensor is mapped, and only eight more files may be open at once."""
    monkeypatch.setattr(tensors, "_SMALLEST_MAPPING", 1)
    limits, spare = resource.getrlimit(resource.RLIMIT_NOFILE), [os.dup(0) for _ in range(8)]
    for descriptor in spare:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(spare) + 1, limits[1]))
    with monkeypatch.context() as patch:
        patch.setattr(resource, "setrlimit", lambda *_: None)
        yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    kinds = [gguf.GGMLQuantizationType.BF16, gguf.GGMLQuantizationType.F32]
    return tiny_model(), ggufs.convert(tmp_path_factory.mktemp("gguf"), "laguna", kinds)


def test_mapped_tensors_hold_no_descriptor_and_never_change_their_file(stored):
    before, content = psutil.Process().num_fds(), stored.path.read_bytes()
    held = [stored.read() for _ in range(1536)]
    assert psutil.Process().num_fds() <= before
    held[0].zero_()
    assert held[1].numpy().tobytes() == content[5000 : 5000 + SIZE]
    assert stored.path.read_bytes() == content


@pytest.mark.skipif(not psutil.LINUX, reason="reads the mappings from /proc")
def test_a_mapping_lasts_as_long_as_any_view_and_is_then_evicted(stored, monkeypatch):
    def is_mapped():
        return str(stored.path) in Path("/proc/self/maps").read_text()

    evictions = []
    monkeypatch.setattr(tensors, "_evict", lambda *_: evictions.append(is_mapped()))
    view = stored.read(Reading(evict=True))[1:].numpy()
    assert is_mapped() and view[0] == 5001 % 256 and not evictions
    del view
    assert evictions == [False]


def test_a_file_that_was_cut_short_is_an_error_and_not_a_signal(stored):
    os.truncate(stored.path, 5000 + SIZE - 1)
    with pytest.raises(CheckpointError, match=r"cannot read w from .*: the file ends early"):
        stored.read()


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name not in KERNELS[1:]])
def test_each_back_end_loads_both_formats(models, few_descriptors, backend):
    for model in models:
        assert Rig(model, backend, slots=1).logits([5, 6]).isfinite().all()


def test_the_tools_read_weights(tiny_model, tmp_path, few_descriptors):
    model, output = str(tiny_model()), str(tmp_path / "quantized")
    assert main(["quantize", model, output, "--format", "fp8"]) == 0
    assert main(["diff", model, output]) == 0
    assert main(["doctor", output]) == 0


def write_nvfp4_laguna(folder):
    """Its last layer has 256 experts, whose codes are just large enough to be mapped."""
    hidden, generator = tiny.COMMON["hidden_size"], torch.Generator().manual_seed(0)
    inner = 2 * SIZE // hidden

    def pack_experts(weights):
        for name in [name for name in weights if ".experts." in name and "_proj" in name]:
            del weights[name]
            outputs, inputs = (hidden, inner) if "down" in name else (inner, hidden)
            codes = torch.randint(256, (outputs, inputs // 2), generator=generator)
            weights[f"{name}_packed"] = codes.to(torch.uint8)
            weights[f"{name}_scale"] = torch.ones(outputs, inputs // 16).to(FP8)
            weights[f"{name}_global_scale"] = torch.tensor([100.0])

    tiny.write_model(folder, num_experts=256, mlp_layer_types=["dense", "dense", "sparse"])
    tiny.edit_tensors(folder, pack_experts)
    tiny.edit_config(folder, moe_intermediate_size=inner)
    return folder


@pytest.mark.skipif(not MLX, reason="MLX is not installed")
def test_the_readmes_job_answers_through_mlx_with_256_experts_a_layer(tiny_drafters, tmp_path):
    model = write_nvfp4_laguna(tmp_path / "laguna")
    drafter = {"model": str(tiny_drafters["laguna"].folder), "adaptive": False}
    tiny.edit_config(model, "generation_config.json", speculative_config=drafter)
    flags = ["--backend=mlx", "--served-model-name=laguna", f"--kv-cache-dir={tmp_path / 'kv'}"]
    body = {
        "model": "laguna",
        "messages": [{"role": "user", "content": "Say something. " * 5}],
        "max_tokens": 6,
        "ignore_eos": True,
    }
    with server(model, flags, tmp_path / "log", with_descriptors(256)) as (url, process):
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=120, trust_env=False)
        assert reply.json()["usage"]["completion_tokens"] == 6, reply.text
        assert process.num_fds() < 32
        process.terminate()
        assert process.wait(60) == 0
    log = (tmp_path / "log").read_text()
    assert "mlx back end" in log and "dflash" in log and "Falling back" not in log
    assert len(list((tmp_path / "kv/leadout-pages").iterdir())) > 2
