"""Damaged and unsupported checkpoints: each gives one message that names the cause."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors import SafetensorError, deserialize
from safetensors.torch import load_file, save_file

from leadout.chat.template import ChatTemplate
from leadout.checkpoints.gguf.container import read_gguf
from leadout.checkpoints.locate import locate
from leadout.checkpoints.safetensors.headers import read_headers
from leadout.checkpoints.tensors import Reading
from leadout.errors import CheckpointError, LeadoutError, OptionError
from leadout.models.describe import describe_model
from leadout.tools.convert.text import Text
from support import ggufs, tiny

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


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
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method = 'hqq' is not supported"),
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


def test_a_shard_is_refused_exactly_when_the_safetensors_package_refuses_it(tmp_path):
    generator, path, verdicts = random.Random(0), tmp_path / "model.safetensors", []
    for _ in range(200):
        entries, end = {}, 0
        for name in generator.sample("abcd", generator.randrange(5)):
            begin, size = max(end + generator.choice([0] * 8 + [-2, 1]), 0), generator.randrange(4)
            entries[name] = {"dtype": "U8", "shape": [size], "data_offsets": [begin, begin + size]}
            end = begin + size
        header = json.dumps(entries, sort_keys=True).encode()
        data = bytes(max(end + generator.choice([0, 0, 0, -1, 1]), 0))
        path.write_bytes(len(header).to_bytes(8, "little") + header + data)
        try:
            deserialize(path.read_bytes())
        except SafetensorError:
            with pytest.raises(CheckpointError, match=r"is (damaged|too long|truncated): "):
                read_headers(tmp_path)
            verdicts.append(False)
        else:
            verdicts.append(read_headers(tmp_path).keys() == entries.keys())
    assert 50 < sum(verdicts) < 150


def test_a_badly_resumed_download(folder):
    path = folder / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + data[len(data) // 2 - 4096 :])
    assert f"{path} is too long: it has {len(data) + 4096:,} bytes" in refusal(folder)


@pytest.mark.parametrize("alignment", [32, 256])
def test_a_gguf_file_may_hold_padding_and_nothing_else(tmp_path, alignment):
    tensors = [(name, np.ones(67, np.float32), None) for name in ("first", "second")]
    path = ggufs.write(tmp_path / "a.gguf", "llama", {"general.alignment": alignment}, tensors)
    data, file = path.read_bytes(), read_gguf(path)
    second = file.tensors["second"]
    path.write_bytes(data[: second.offset + second.nbytes])
    assert read_gguf(path).tensors == file.tensors

    def moved(by):
        offset = second.offset - file.data_start + by
        return data.replace(file.table, file.table[:-8] + offset.to_bytes(8, "little"))

    for damaged, message in (
        (data + b"\0", "is too long"),
        (moved(-alignment), "second overlaps first"),
        (moved(alignment) + bytes(alignment), "second leaves unused bytes after first"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match=message):
            read_gguf(path)


def test_a_pointer_in_place_of_any_file_is_named(stored, tmp_path):
    folder = shutil.copytree(stored / "nvfp4", tmp_path / "model")
    (folder / "leadout_provenance.json").unlink()
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        (folder / name).write_text("{}")
    for path in folder.iterdir():
        data = path.read_bytes()
        path.write_text(POINTER)
        with pytest.raises(CheckpointError, match="is a Git LFS pointer") as caught:
            describe_model(source := locate(str(folder)))
            source.tokenizer(), source.generation_config(), ChatTemplate.of(source)
        assert path.name.replace("chat_template.jinja", "chat template") in str(caught.value)
        path.write_bytes(data)
    for read in (read_gguf, lambda path: Text.read(path, 100)):
        (tmp_path / "file").write_text(POINTER)
        with pytest.raises(LeadoutError, match="is a Git LFS pointer"):
            read(tmp_path / "file")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (POINTER, "is a Git LFS pointer"),
        ("Entry not found", "never reads the messages, and begins with 'Entry not found'"),
        ('{"error": "Invalid credentials"}', "never reads the messages"),
        ("<!DOCTYPE html><pre>{{ messages }}</pre>", "is a saved web page"),
        ("\n<html lang=en><script>f({{a: 1}})</script>", "is a saved web page"),
    ],
)
def test_what_is_no_chat_template_is_refused_wherever_it_stands(tmp_path, text, message):
    with pytest.raises(OptionError, match=message):
        ChatTemplate.load(tmp_path, text)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": text}))
    with pytest.raises(CheckpointError, match=message):
        ChatTemplate.load(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / "chat_template.jinja").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        ChatTemplate.load(tmp_path)
    assert ChatTemplate.load(tmp_path, "<s>{{ messages[0] }}").render(["a"]) == "<s>a"
