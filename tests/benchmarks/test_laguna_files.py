import json
import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from tokenizers import Tokenizer

from support import laguna_files

REAL = Path(__file__).parents[3] / "shared" / "data" / "laguna"
needs_real_files = pytest.mark.skipif(not REAL.is_dir(), reason="Laguna's real files are absent")

SMALL_TARGET = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "vocab_size": 400,
    "max_position_embeddings": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def layout(folder):
    """Each tensor's dtype and shape, as the safetensors library reads and validates them."""
    found = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            for name in file.offset_keys():
                view = file.get_slice(name)
                found[name] = {"dtype": view.get_dtype(), "shape": view.get_shape()}
    return found


def payload_bytes(tensors):
    return sum(
        math.prod(t["shape"]) * laguna_files.ITEM_BYTES[t["dtype"]] for t in tensors.values()
    )


@pytest.fixture(scope="module")
def july(tmp_path_factory):
    folder = laguna_files.write_sparse_target(tmp_path_factory.mktemp("july"), "07614121")
    return folder, layout(folder)


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    return laguna_files.write_sparse_drafter(tmp_path_factory.mktemp("drafter"))


def test_july_revision_has_the_published_size_and_takes_little_disk(july):
    folder, tensors = july
    index = read_json(folder / "model.safetensors.index.json")
    assert len(tensors) == 145_153
    assert payload_bytes(tensors) == index["metadata"]["total_size"] == 71_898_733_760
    assert index["weight_map"].keys() == tensors.keys()
    assert read_json(folder / "config.json")["max_position_embeddings"] == 262_144
    assert sum(path.stat().st_blocks * 512 for path in folder.iterdir()) < 100_000_000


def test_august_revision_keeps_its_last_experts_in_bf16_and_has_no_kv_scales():
    config = laguna_files.target_config("f8fdfcdc")
    names = {tensor.name for tensor in laguna_files.target_tensors(config, "f8fdfcdc")}
    assert len(names) == 126_625
    assert "model.layers.39.mlp.experts.0.up_proj.weight_packed" in names
    assert "model.layers.40.mlp.experts.0.up_proj.weight" in names
    assert not any(name.endswith(("k_scale", "v_scale")) for name in names)
    assert config["max_position_embeddings"] == 1_048_576


def test_drafter_has_the_published_size(drafter):
    tensors = layout(drafter)
    assert (len(tensors), payload_bytes(tensors)) == (69, 2 * 1_114_977_792)


def test_tokenizer_has_lagunas_size_and_markup_ids(july):
    tokenizer = Tokenizer.from_file(str(july[0] / "tokenizer.json"))
    text = "<assistant><think>naïve words</think></assistant>"
    ids = tokenizer.encode(text).ids
    assert tokenizer.get_vocab_size() == 100_352
    assert ids[:3] + ids[-2:] == [2, 23, 18, 19, 24]
    assert tokenizer.decode(ids) == text.removesuffix("</assistant>")


@needs_real_files
def test_july_revision_matches_the_real_inventory(july):
    table = (REAL / "S-2.1-NVFP4" / "inventory_tables.txt").read_text(encoding="utf-8")
    rows = re.findall(r"`(\S+)` \| (\d+) \| (\w+) \| (.*?) \|", table.split("### Draft")[0])
    real = {name: (dtype, shapes.split(" / ")) for name, _, dtype, shapes in rows}
    counts = Counter()
    for name, tensor in july[1].items():
        pattern = re.sub(r"experts\.\d+", "experts.E", re.sub(r"layers\.\d+", "layers.N", name))
        counts[pattern] += 1
        assert tensor["dtype"] == real[pattern][0]
        assert str(tensor["shape"]) in real[pattern][1]
    assert counts == {name: int(count) for name, count, _, _ in rows}


@needs_real_files
def test_configs_and_drafter_match_the_real_ones(drafter):
    config = laguna_files.target_config("f8fdfcdc")
    del config["quantization_config"]
    assert config.items() <= read_json(REAL / "S-2.1" / "config.json").items()
    real = REAL / "S-2.1-DFlash-NVFP4"
    assert read_json(drafter / "config.json") == read_json(real / "config.4cdcc6e9.json")
    assert layout(drafter) == read_json(real / "header_dump.json")


def test_random_experts_decode_to_the_magnitude_of_trained_weights(tmp_path, monkeypatch):
    narrow = laguna_files.target_config("07614121", 2, 400)
    narrow |= {"hidden_size": 256, "intermediate_size": 64, "num_experts": 2}
    monkeypatch.setattr(laguna_files, "target_config", lambda *_: narrow)
    folder = laguna_files.write_slice(tmp_path / "slice")
    tensors = load_file(folder / "model-00001-of-00001.safetensors")
    module = "model.layers.1.mlp.experts.1.up_proj"
    packed = tensors[f"{module}.weight_packed"].long()
    codes = torch.stack([packed & 7, packed >> 4 & 7], dim=-1).flatten(1)
    scales = tensors[f"{module}.weight_scale"].float().repeat_interleave(16, dim=1)
    weight = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes] * scales
    rms = (weight / tensors[f"{module}.weight_global_scale"]).square().mean().sqrt()
    assert rms.item() == pytest.approx(256**-0.5, rel=0.3)
    assert tensors["model.norm.weight"].float().std() > 0.05
    assert np.count_nonzero(tensors["model.layers.1.mlp.experts.e_score_correction_bias"]) == 2


def test_generic_drafter_loads_into_the_dflash_package(tmp_path):
    from dflash.model import DFlashDraftModel

    folder = laguna_files.write_random_drafter(
        tmp_path / "drafter", SMALL_TARGET, layers=2, variant="generic", block_size=8
    )
    model, report = DFlashDraftModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert (model.block_size, model.target_layer_ids) == (8, [2, 3])


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not empty"):
        laguna_files.write_random_drafter(tmp_path, SMALL_TARGET, layers=1, variant="laguna")
