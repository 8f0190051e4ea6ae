"""Planning and examining a checkpoint that has not been downloaded."""

import json
import shutil
from contextlib import closing

import huggingface_hub
import pytest
import torch

from leadout.checkpoints.locate import locate
from leadout.checkpoints.safetensors import remote
from leadout.checkpoints.safetensors.headers import read_headers
from leadout.cli.main import main
from leadout.errors import CheckpointError, OptionError
from support import mock_hub, tiny
from support.engines import ask, request, start


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("sharded"), shard_size="300KB")


@pytest.fixture
def hub(monkeypatch, tmp_path, sharded):
    monkeypatch.setattr(remote, "_FIRST_BYTES", 1000)  # so that headers take a second request
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.folders["tiny/model"] = shutil.copytree(sharded, tmp_path / "model")
        yield hub


def placed(tensors):
    return {name: (t.path.name, t.dtype, t.shape, t.offset) for name, t in tensors.items()}


def test_a_shard_that_the_index_leaves_out_is_planned_and_downloaded(hub, sharded, capsys):
    folder, extra = hub.folders["tiny/model"], "model_extra_tensors.safetensors"
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    last = max(index.values())
    shutil.copy(folder / last, folder / "model.fp16.safetensors")  # and this is never read
    (folder / last).rename(folder / extra)
    kept = {name: file for name, file in index.items() if file != last}
    tiny.edit_config(folder, "model.safetensors.index.json", weight_map=kept)
    source = locate("tiny/model")
    assert source.peek_headers().keys() == index.keys() and extra in source.missing_weights()
    assert source.headers().keys() == read_headers(folder).keys() == index.keys()
    assert main(["doctor", "--json", "tiny/model"]) == 0
    assert json.loads(capsys.readouterr().out)["findings"] == []


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_headers_come_without_the_weights(hub, sharded, honours_ranges):
    hub.honours_ranges = honours_ranges
    source = locate("tiny/model")
    assert placed(remote.peek_headers(source)) == placed(read_headers(sharded))
    assert not hub.downloads and not list(source.folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "has no model-00001"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes() + b"x"), "too long"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
        (lambda path: path.write_text("<html>Sign in</html>"), "not a safetensors file"),
    ],
)
def test_damage_on_the_hub_is_named(hub, damage, message):
    damage(min(hub.folders["tiny/model"].glob("*.safetensors")))
    with pytest.raises(CheckpointError, match=message):
        remote.peek_headers(locate("tiny/model"))


def test_a_server_downloads_only_once_its_plan_holds(hub, sharded, capsys):
    assert main(["fit", "tiny/model", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["model"] == {"name": "tiny/model", "commit": mock_hub.COMMIT}
    with pytest.raises(OptionError, match="may be used"):
        start("tiny/model", gpu_memory_utilization=1e-4)
    sent = sum(size for (_, name), size in hub.sent_bytes.items() if name.endswith("tensors"))
    assert not hub.downloads and sent < plan["checkpoint_bytes"] / 10

    wanted = request([5, 6], max_tokens=4, temperature=0)
    with closing(start("tiny/model")) as fetched, closing(start(sharded)) as local:
        assert ask(fetched, wanted).ids == ask(local, wanted).ids


def test_only_a_drafter_that_was_asked_for_must_arrive(hub, tiny_drafters, caplog):
    hub.folders["tiny/drafter"], hub.failing = tiny_drafters["laguna"].folder, {"tiny/drafter"}
    named = {"model": "tiny/drafter"}
    tiny.edit_config(hub.folders["tiny/model"], "generation_config.json", speculative_config=named)
    with pytest.raises(CheckpointError, match="cannot get tiny/drafter"):
        start("tiny/model", named)
    assert not hub.downloads
    with closing(start("tiny/model", {})) as engine:
        assert engine.info.drafters == ["ngram"]
    assert "ngram drafting alone" in caplog.text


def test_the_doctor_reads_scales_on_the_hub_and_asks_for_a_pin(hub, tiny_model, tmp_path, capsys):
    name = "poolside/Laguna-tiny"
    folder = hub.folders[name] = shutil.copytree(tiny_model(), tmp_path / "scaled")
    scales = {
        f"model.layers.{layer}.self_attn.{kind}_scale": torch.tensor([0.1 * layer])
        for layer in range(3)
        for kind in "kv"
    }
    tiny.edit_tensors(folder, lambda tensors: tensors.update(scales))

    def codes(*words):
        main(["doctor", *words, "--json"])
        return [found["code"] for found in json.loads(capsys.readouterr().out)["findings"]]

    assert codes(name) == ["scale_value", "unpinned"]
    assert codes(name, "--revision", mock_hub.COMMIT[:8]) == ["scale_value"]
    assert codes("tiny/model") == []
    assert not hub.downloads


def test_a_fingerprint_is_no_reason_to_download(hub, tiny_drafters, tmp_path, capsys):
    drafter = shutil.copytree(tiny_drafters["laguna"].folder, tmp_path / "drafter")
    tiny.edit_config(drafter, leadout_target_fingerprint={"version": 1})
    assert main(["doctor", "tiny/model", "--drafter", str(drafter)]) == 0
    assert "fingerprint of the model was not compared" in capsys.readouterr().out
    assert not hub.downloads


@pytest.mark.real_model
def test_granite_is_planned_and_examined_by_name(monkeypatch, tmp_path, capsys):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert main(["fit", name, "--memory", "16GiB", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["checkpoint_bytes"], plan["max_model_len"]) == (2 * 1_334_628_352, 131_072)
    for model in (name, "HuggingFaceTB/SmolLM2-135M-Instruct"):
        assert main(["doctor", model, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["findings"] == []
    assert not list(tmp_path.rglob("*.safetensors"))
