"""Laguna's releases: its real small files, and the pairs that are known to be bad."""

import hashlib
import json
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from leadout.chat.template import ChatTemplate
from leadout.checkpoints import releases
from leadout.checkpoints.config import Config
from leadout.checkpoints.locate import locate
from leadout.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint
from leadout.checkpoints.tensors import StoredTensor
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.loader.resolve import resolve
from leadout.models.describe import describe_model
from leadout.speculation import pairing
from leadout.tools.doctor import positions, prompts, quantization
from leadout.tools.doctor.drafter import examine_drafter
from leadout.tools.doctor.findings import Chart
from leadout.tools.doctor.target import Target
from support import laguna_files, mock_hub, tiny

ROTATION = {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}}
DRAFTER = "models--poolside--Laguna-S-2.1-DFlash"
NARROW = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "head_dim": 32,
    "num_key_value_heads": 1,
    "num_attention_heads": 1,
    "num_attention_heads_per_layer": [1] * 48,
}


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """All 48 layers of the July release, and a drafter for it."""
    folder = tmp_path_factory.mktemp("narrow")
    config = laguna_files.target_config("07614121", vocab_size=400) | NARROW
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(laguna_files, "target_config", lambda *_: config)
        laguna_files.write_slice(folder / "model")
    laguna_files.write_random_drafter(folder / "drafter", config, layers=2, variant="laguna")
    return folder


@pytest.fixture
def faults(findings):
    return lambda *words: [found for found in findings(*words) if found.startswith("fault")]


def served(caplog, target, **speculative):
    """The drafter that a start takes, and what it warns of."""
    caplog.clear()
    files = resolve(EngineOptions(model=str(target), speculative=SpeculativeConfig(**speculative)))
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    return files.drafter.source, " ".join(warnings)


@pytest.mark.parametrize(
    ("rotated", "cached_as", "own"),
    [
        (False, f"{DRAFTER}-NVFP4/snapshots/4cdcc6e9", None),
        (False, f"{DRAFTER}-NVFP4/snapshots/b3b5921a", None),
        (False, f"{DRAFTER}-NVFP4/snapshots/72379475", "4cdcc6e9"),
        (False, f"{DRAFTER}/snapshots/b0486d1", "4cdcc6e9"),
        (True, f"{DRAFTER}-NVFP4/snapshots/4cdcc6e9", "72379475"),
    ],
)
def test_pairs_known_by_name(narrow, tmp_path, faults, rotated, cached_as, own):
    model = shutil.copytree(narrow / "model", tmp_path / "model")
    if rotated:
        settings = Config.load(model).values["quantization_config"]
        tiny.edit_config(model, quantization_config=settings | {"transform_config": ROTATION})
    found = faults(model, "--drafter", shutil.copytree(narrow / "drafter", tmp_path / cached_as))
    assert [("bad_pair" in line, line[-8:]) for line in found] == ([(True, own)] if own else [])


def test_a_renamed_drafter_is_known_by_its_digest_or_its_theta(
    narrow, tmp_path, faults, monkeypatch, caplog
):
    words = narrow / "model", "--drafter", shutil.copytree(narrow / "drafter", tmp_path / "copy")
    assert faults(*words) == []
    tiny.edit_config(words[2], rope_theta=10000.0)
    [found] = faults(*words)
    assert "rope_theta is 10,000" in found

    weights = (words[2] / "model.safetensors").read_bytes()
    stale = releases.TARGETS[0].drafter._replace(digest=hashlib.sha256(weights).hexdigest()[:8])
    monkeypatch.setattr(releases, "DRAFTER_FILE_BYTES", len(weights))
    monkeypatch.setattr(releases, "DRAFTERS", [stale])
    [found] = faults(*words)
    assert "bad_pair" in found and "72379475" in found
    assert "at revision 4cdcc6e9" in served(caplog, words[0], model=str(words[2]))[1]


def test_the_digests_are_those_of_the_published_files(laguna_data):
    for manifest in (laguna_data / "S-2.1-NVFP4/manifests").glob("*.sha256.txt"):
        [line] = [x for x in manifest.read_text().splitlines() if x.endswith("/model.safetensors")]
        target, drafter = manifest.name.removesuffix(".sha256.txt").split("+")
        [known] = [each for each in releases.DRAFTERS if each.commit.startswith(drafter)]
        assert known.digest == line[:8]
        assert any(each.commit.startswith(target) for each in releases.TARGETS)


@pytest.fixture
def hub(monkeypatch, tmp_path, narrow):
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        for name, part in ((releases.TARGET, "model"), (releases.NVFP4_DRAFTER, "drafter")):
            hub.folders[name] = shutil.copytree(narrow / part, tmp_path / part)
        named = {"method": "dflash", "model": releases.BF16_DRAFTER}
        (tmp_path / "model/generation_config.json").write_text(
            json.dumps({"speculative_config": named})
        )
        yield hub


def cache_offline(hub, monkeypatch, target, drafter):
    hub.commits = {releases.TARGET: target, releases.NVFP4_DRAFTER: drafter}
    for name, commit in hub.commits.items():
        huggingface_hub.snapshot_download(name, revision=commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        ("07614121b31898586430f189d27a25a0be310843", "4cdcc6e9b29105e8ff5790885cadccbeb4f33f54"),
        ("826aacdf6d8b2699d4e367def6f17c83b06044c2", "b3b5921a900b9e0a1e27e50bdaeb480692a6d19b"),
    ],
)
def test_a_cached_pair_resolves_offline(hub, monkeypatch, caplog, target, drafter):
    cache_offline(hub, monkeypatch, target, drafter)
    resolved = resolve(EngineOptions(model=releases.TARGET, revision=target[:8]))
    assert (resolved.source.commit, resolved.drafter.source.commit) == (target, drafter)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(("cached", "used"), [(2, True), (0, False)])
def test_another_cached_drafter_is_used_only_if_it_fits(hub, monkeypatch, cached, used):
    commit = releases.DRAFTERS[cached].commit
    cache_offline(hub, monkeypatch, releases.TARGETS[1].commit, commit)
    drafter = resolve(EngineOptions(model=releases.TARGET)).drafter
    assert (drafter and drafter.source.commit) == (commit if used else None)


@pytest.mark.parametrize(
    ("rotated", "positions", "own"),
    [(False, 262_144, "4cdcc6e9"), (False, 1_048_576, "b3b5921a"), (True, 262_144, "72379475")],
)
def test_unknown_commits_are_judged_by_their_contents(hub, caplog, rotated, positions, own):
    model = hub.folders[releases.TARGET]
    settings = Config.load(model).values["quantization_config"]
    settings |= {"transform_config": ROTATION} if rotated else {}
    tiny.edit_config(model, quantization_config=settings, max_position_embeddings=positions)
    target = locate(releases.TARGET)
    layout = describe_model(target)
    _, commit = pairing.paired_drafter(target, layout, target.generation_config().values)
    assert commit.startswith(own) and len(commit) == 40

    drafter = SafetensorsCheckpoint(
        releases.NVFP4_DRAFTER, hub.folders[releases.NVFP4_DRAFTER], mock_hub.COMMIT
    )
    for theta in (1e4, 5e5):
        caplog.clear()
        tiny.edit_config(drafter.folder, rope_theta=theta)
        pairing.warn_of_bad_pair(target, layout, drafter)
        assert (f"at revision {own}" in caplog.text) == (rotated != (theta == 1e4))


def test_a_cached_drafter_is_known_by_the_name_of_its_blob(narrow, tmp_path):
    with (blob := tmp_path / "af206f7d".ljust(64, "0")).open("wb") as file:
        file.truncate(releases.DRAFTER_FILE_BYTES)
    (tmp_path / "model.safetensors").symlink_to(blob)
    target, drafter = (
        locate(str(narrow / "model")),
        SafetensorsCheckpoint("a/copy", tmp_path, mock_hub.COMMIT),
    )
    own = pairing.better_drafter(target, describe_model(target), drafter)
    assert own.commit.startswith("4cdcc6e9")


def test_a_drafter_on_the_hub_is_known_before_its_download_and_in_the_shared_store(
    hub, tmp_path, monkeypatch, caplog
):
    folder = hub.folders["a/copy"] = hub.folders[releases.NVFP4_DRAFTER]
    weights = (folder / "model.safetensors").read_bytes()
    digest = hashlib.sha256(weights).hexdigest()
    monkeypatch.setattr(releases, "DRAFTERS", [releases.DRAFTERS[0]._replace(digest=digest[:8])])
    drafter, warnings = served(caplog, releases.TARGET, model="a/copy")
    assert "at revision 4cdcc6e9" in warnings and not hub.downloads

    drafter.fetch_weights()
    blob = drafter.folder.parents[1] / "blobs" / digest
    assert publish_blob_to_shared_store(
        blob_path=str(blob),
        xet_hash="e" * 64,
        cache_dir=tmp_path / "cache",
        expected_size=len(weights),
    )
    assert pairing.identify_drafter(drafter).commit == releases.DRAFTERS[0].commit


@pytest.fixture(scope="module")
def narrow_int4(narrow, tmp_path_factory):
    def to_int4(tensors):
        for name in [name for name in tensors if name.endswith(".weight_packed")]:
            module, (rows, columns) = name.rpartition(".")[0], tensors[name].shape
            tensors[name] = torch.zeros(rows, columns // 4, dtype=torch.int32)
            tensors[f"{module}.weight_scale"] = torch.ones(rows, columns // 16).bfloat16()
            del tensors[f"{module}.weight_global_scale"], tensors[f"{module}.input_global_scale"]

    folder = shutil.copytree(narrow / "model", tmp_path_factory.mktemp("int4") / "model")
    (folder / "model.safetensors.index.json").unlink()
    next(folder.glob("*.safetensors")).rename(folder / "model.safetensors")
    tiny.edit_tensors(folder, to_int4)
    named = {"method": "dflash", "model": releases.BF16_DRAFTER}
    tiny.edit_config(folder, "generation_config.json", speculative_config=named)
    return folder


INT4_DRAFTERS = (
    "5e07c246915c86dc6920fead03d019989224f2ba",
    "f6b32f4fb7ef2fb2ad481bb4c05433a2bf8b0ed1",
)


@pytest.mark.parametrize(
    ("commit", "rotated", "own"),
    [
        ("4bbfc285f2f8b3b6b526274c133b7b17aae6c8cb", False, 0),
        ("67dbeda456e68139f281c40831f9d12049d8fc11", True, 1),
        (mock_hub.COMMIT, True, 0),
        (mock_hub.COMMIT, False, 1),
    ],
)
def test_each_int4_release_has_its_own_drafter(
    hub, narrow, narrow_int4, tmp_path, caplog, examine, commit, rotated, own
):
    """A known commit decides, whatever the contents are like."""
    cached = tmp_path / "models--poolside--Laguna-S-2.1-INT4/snapshots" / commit
    model = shutil.copytree(narrow_int4, cached)
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    settings |= {"transform_config": ROTATION} if rotated else {}
    tiny.edit_config(model, quantization_config=settings)
    name, right, wrong = "poolside/Laguna-S-2.1-DFlash-INT4", *INT4_DRAFTERS[:: -1 if own else 1]
    hub.folders[name], hub.commits[name] = narrow / "drafter", wrong

    def bad_pairs(report):
        return [found["remedy"] for found in report["findings"] if found["code"] == "bad_pair"]

    assert f"at revision {right[:8]}" in served(caplog, model, model=name)[1]
    assert bad_pairs(examine(model, "--drafter", name)) == [f"use {name} at revision {right[:8]}"]
    drafter, warnings = served(caplog, model)
    assert (drafter.name, drafter.commit) == (name, right) and "other weights" not in warnings
    report = examine(model)
    assert (report["drafter"]["commit"], bad_pairs(report)) == (right, [])
    assert not hub.downloads


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("S-2.1/config.json", []),
        ("XS-2.1/config.reformatted.json", []),
        ("XS-2.1-INT4/config.json", ["rotation"]),
        ("XS-2.1-NVFP4-mlx/config.reformatted.json", []),
    ],
)
def test_the_real_configs(laguna_data, name, codes):
    """One release is rotated, and the MLX export has an attention factor that is ignored."""
    config, chart = Config(json.loads((laguna_data / name).read_text()), name), Chart("model")
    positions.check_window(config, chart)
    positions.check_rotary(config, chart)
    quantization.check_rotation(config.section("quantization_config"), chart)
    assert [found.code for found in chart.findings] == codes


def test_the_real_int4_config_describes_its_tensors(laguna_data):
    config, chart, tensors = Config.load(laguna_data / "XS-2.1-INT4"), Chart("model"), {}
    shapes = laguna_files.target_config("f8fdfcdc", layers=40) | {"num_experts": 2}
    for name, dtype, shape, *_ in laguna_files.target_tensors(shapes, "f8fdfcdc"):
        if "global_scale" not in name:
            kind = torch.int32 if dtype == "U8" else torch.bfloat16
            tensors[name] = StoredTensor(name, laguna_data, kind, shape, 0)
    quantization.check_modules(config.section("quantization_config"), tensors, chart)
    assert not chart.findings


def test_the_real_template_and_drafter(laguna_data, tmp_path):
    source, chart = SafetensorsCheckpoint("S", laguna_data / "S-2.1", None), Chart("model")
    config, generation = source.config(), source.generation_config()
    prompts.check_thinking(source, config, generation, ChatTemplate.load(source.folder), chart)
    assert "--default-chat-template-kwargs" in chart.notes[0]
    drafter = laguna_files.write_sparse_drafter(tmp_path / "drafter")
    shutil.copy(laguna_data / "S-2.1-DFlash-NVFP4/config.b3b5921a.json", drafter / "config.json")
    examine_drafter(SafetensorsCheckpoint("D", drafter, None), Target(source, config), chart)
    assert not chart.findings
