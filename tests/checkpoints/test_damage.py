"""Damaged and unsupported checkpoints: each gives one message that names the cause."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from leadout.checkpoints.locate import locate
from leadout.checkpoints.safetensors.headers import read_headers
from leadout.checkpoints.tensors import Reading
from leadout.errors import CheckpointError
from leadout.models.describe import describe_model
from support import tiny


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def refusal(folder):
    with pytest.raises(CheckpointError) as caught:
        describe_model(locate(str(folder)))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("evict", [False, True])
@pytest.mark.parametrize("buffer", [None, lambda size: torch.empty(size, dtype=torch.uint8)])
def test_tensors_read_as_the_safetensors_package_reads_them(tmp_path, evict, buffer):
    reading = Reading(evict=evict, buffer=buffer)
    tensors = {"a": torch.randn(300, 301), "b": torch.randn(3).bfloat16(), "c": torch.tensor(2.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    stored = read_headers(tmp_path)
    for name, expected in load_file(tmp_path / "model.safetensors").items():
        assert torch.equal(stored[name].read(reading), expected)
    assert torch.equal(stored["a"].rows(7, 290).read(reading), tensors["a"][7:290])


def test_a_truncated_or_missing_shard(tmp_path):
    shard = sorted(tiny.write_model(tmp_path, shard_size="200KB").glob("*.safetensors"))[1]
    data = shard.read_bytes()
    for length in (len(data) - 1, len(data) // 2, 100, 3, 0):
        shard.write_bytes(data[:length])
        assert f"{shard} is truncated: it has {length:,} bytes" in refusal(tmp_path)
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in refusal(tmp_path)
    shard.unlink()
    assert f"{shard} is missing" in refusal(tmp_path)


def test_any_damage_to_a_header_is_refused_or_harmless(folder):
    path, generator = folder / "model.safetensors", random.Random(0)
    data, refused = path.read_bytes(), 0
    for _ in range(150):
        damaged = bytearray(data)
        damaged[generator.randrange(4000)] = generator.choice(b'0189-."{}[],:a\xff')
        path.write_bytes(damaged)
        try:
            describe_model(locate(str(folder)))
        except CheckpointError:
            refused += 1
    assert refused > 100


def test_any_value_in_the_config_is_refused_or_harmless(folder):
    config, refused = json.loads((folder / "config.json").read_text()), 0
    for key in config:
        for value in (None, -1, 0, 1.5, 10**400, "x", [], ["x"], [0, 0, 0], {"a": 1}, True):
            (folder / "config.json").write_text(json.dumps(config | {key: value}))
            try:
                describe_model(locate(str(folder)))
            except CheckpointError:
                refused += 1
    assert refused > 200


def rotation(location):
    return {"transform_config": {"config_groups": {"R1": {"apply": [{"location": location}]}}}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba' is not supported; the supported ones are"),
        ({"dflash_config": {}}, "this is a drafter"),
        (
            {"swa_attention_sink_enabled": True},
            "swa_attention_sink_enabled = True is not supported",
        ),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"num_attention_heads_per_layer": [4, 4, 4]}, "layers.1.self_attn.q_proj.weight"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method = 'awq' is not supported"),
        ({"quantization_config": rotation("k_cache")}, "location = 'k_cache' is not supported"),
    ],
)
def test_unsupported_configs(folder, changes, message):
    tiny.edit_config(folder, **changes)
    assert message in refusal(folder)


def test_rotated_weights_load_with_a_warning(folder, caplog):
    tiny.edit_config(folder, quantization_config=rotation("weight_input"))
    describe_model(locate(str(folder)))
    assert "rotated" in caplog.text


def test_a_tensor_that_nothing_claims(folder):
    name = "model.layers.0.self_attn.q_proj.bias"
    tiny.edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(128)}))
    assert f"no use for here, such as {name}" in refusal(folder)


def test_an_index_may_not_point_outside_its_folder(folder):
    index = {"weight_map": {"lm_head.weight": "../other.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside its folder" in refusal(folder)


def test_paths_that_hold_no_checkpoint(tmp_path):
    assert "there is no folder" in refusal(tmp_path / "absent")
    assert "config.json: No such file" in refusal(tmp_path)
    (tmp_path / "config.json").write_text("[" * 100_000)
    assert "is not valid JSON" in refusal(tmp_path)
    assert "is a file" in refusal(tmp_path / "config.json")
