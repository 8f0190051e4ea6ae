"""Files with the exact layouts of Qwen's published models. Resolving one claims every tensor."""

import json
import logging

import pytest

from leadout.backends.device_memory import DeviceMemory
from leadout.backends.paging import FULL, PAGE_TOKENS, STATE
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.loader.fitting import fit
from leadout.loader.resolve import resolve
from support import ggufs, qwen_files, tiny
from support.laguna_files import write_sparse
from support.plans import machine

SPARK = DeviceMemory(121 * 2**30, 121 * 2**30, "unified")
CARD = DeviceMemory(24 * 2**30, 24 * 2**30, "gpu")


@pytest.fixture(scope="module")
def read(qwen_data):
    return lambda name: json.loads((qwen_data / name).read_text())


def planned(path, memory=SPARK, **options):
    files = resolve(given := EngineOptions(model=str(path), **options))
    plan = fit(given, files, machine(files, memory, 2**37))
    assert plan.fits
    return plan


def test_the_35b_in_bf16(read, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    published = read("Qwen3.6-35B-A3B/config.json"), read("Qwen3.6-35B-A3B/tensors.json")
    plan = planned(write_sparse(tmp_path / "model", *published))
    assert "vision tower is skipped" in caplog.text
    assert plan.drafter.layout is plan.files.layout.mtp and plan.max_model_len == 262_144
    assert plan.demand.page_bytes[FULL] == 11 * 2048 * PAGE_TOKENS
    assert plan.demand.page_bytes[STATE] / 2**20 == pytest.approx(60 + 2.8, abs=0.1)
    assert plan.cache.max_running >= 16 and plan.cache.pages[STATE] >= 32
    assert plan.fixed_parts["drafter"] < 2**29


def test_the_35b_in_nvidias_nvfp4_also_on_one_card(read, tmp_path):
    table = qwen_files.as_modelopt(read("Qwen3.6-35B-A3B/tensors.json"))
    config = read("nvidia-Qwen3.6-35B-A3B-NVFP4/config.json")
    quantized = {name.rpartition(".")[0] for name in table if name.endswith("weight_scale")}
    listed = {
        name.partition(".experts.")[0] + ".experts" * (".experts." in name) for name in quantized
    }
    assert listed == config["quantization_config"]["quantized_layers"].keys()
    folder = write_sparse(tmp_path / "model", config, table)
    assert not planned(folder).placement
    assert planned(folder, CARD).max_model_len >= 65_536


@pytest.mark.parametrize("has_head", [False, True])
def test_the_35b_in_gguf(read, tmp_path, has_head):
    table = qwen_files.gguf_tensors(mtp=has_head)
    published = read("gguf/Qwen3.6-35B-A3B.tensors.json")
    ours = {name: [kind.name, list(shape[::-1])] for name, (shape, kind) in table.items()}
    assert all(ours[name] == each for name, each in published.items())
    heads = read("gguf/Qwen3.6-35B-A3B-MTP.excerpt.json")["mtp_tensors"]
    assert ours.keys() - published.keys() == set(heads if has_head else ())
    tiny.write_tokenizer(tmp_path)
    path = qwen_files.write_gguf(tmp_path / "m.gguf", ggufs.vocabulary(tmp_path), mtp=has_head)
    plan = planned(path)
    assert len(plan.files.layout.layers) == 40 and bool(plan.drafter) == has_head


def test_the_27b_in_mlxs_format_and_with_a_head(read, tmp_path):
    rows = read("mlx-Qwen3.6-27B-4bit/tensor_inventory.json")["tensors"]
    table = {name: (dtype, shape) for name, dtype, shape, *_ in rows}
    config = read("mlx-Qwen3.6-27B-4bit/config.json")
    plan = planned(
        write_sparse(tmp_path / "mlx", config, table), DeviceMemory(2**35, 2**35, "metal")
    )
    assert plan.files.layout.final_norm.offset == 0 and not plan.drafter
    assert plan.demand.page_bytes[STATE] / 2**20 == pytest.approx(144 + 5.7, abs=0.1)
    head = read("unsloth-Qwen3.8-27B-NVFP4/mtp_tensors.json")
    assert planned(write_sparse(tmp_path / "both", config, table | head)).drafter


@pytest.mark.parametrize("name", ["Qwen3.6-35B-A3B-DFlash2", "qwen3.5-35b-a3b-dflash.specforge"])
def test_the_35bs_drafters(read, tmp_path, name):
    published = read("Qwen3.6-35B-A3B/config.json"), read("Qwen3.6-35B-A3B/tensors.json")
    config = read(f"drafters/{name}.json")
    drafter = write_sparse(tmp_path / "drafter", config, qwen_files.drafter_table(config))
    speculative = SpeculativeConfig(model=str(drafter))
    plan = planned(write_sparse(tmp_path / "model", *published), speculative=speculative)
    assert bool(plan.drafter.layout.selector) == name.endswith("2") and plan.demand.lookahead == 0
