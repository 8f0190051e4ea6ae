"""GGUF files on a local stand-in for the Hub."""

import hashlib
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants, hf_hub_download

from leadout.chat.template import ChatTemplate
from leadout.checkpoints.gguf.choice import matching, variants
from leadout.checkpoints.hub_cache import snapshot_at
from leadout.checkpoints.locate import locate
from leadout.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint
from leadout.cli.main import main
from leadout.errors import CheckpointError, OptionError
from support import ggufs, mock_hub, tiny
from support.engines import ask, request, start
from support.mock_hub import COMMIT

NAME = "tiny/model-GGUF"
SPLIT = f"{NAME}:q8_0"
PARTS = [f"m-UD-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
LATER = "1" * 40


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    whole = ggufs.convert(tmp_path_factory.mktemp("whole"), "llama", [Type.Q8_0])
    folder = tmp_path_factory.mktemp("repository")
    (folder / "UD-Q8_0").mkdir()
    half = len(ggufs.read(whole)[1]) // 2 + 1
    # The key makes the header longer than the first request.
    padding = {"general.description": "x" * 70_000}
    ggufs.rewrite(whole, folder / "UD-Q8_0/m-UD-Q8_0.gguf", padding, split_max_tensors=half)
    ternary = ("blk.0.other.weight", np.zeros((1, 54), "u1"), Type.TQ1_0)
    ggufs.rewrite(whole, folder / "m-TQ1_0.gguf", {}, lambda tensors: [*tensors, ternary])
    (folder / "mmproj-Q8_0.gguf").write_bytes(b"GGUF")
    shutil.copy(whole.with_name("config.json"), folder)
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path, files):
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.folders[NAME] = files
        yield hub


@pytest.fixture
def run(capsys):
    def printed(*words):
        status, (out, err) = main(list(words)), capsys.readouterr()
        assert out, err
        return status, out

    return printed


def answer(model, speculative=None):
    with closing(start(model, speculative, max_model_len=64)) as engine:
        return ask(engine, request([5, 6], max_tokens=4, temperature=0)).ids, engine.info


@pytest.mark.parametrize(
    ("choice", "drafter", "expected"),
    [
        ("q4_k_m", False, ["m-Q4_K_M"]),
        ("UD-Q4_K_M", False, ["m-UD-Q4_K_M"]),
        ("Q2_K_XL", False, ["m-UD-Q2_K_XL"]),
        ("Q2_K", False, []),
        ("F16", False, []),
        ("BF16", False, ["m.BF16"]),
        ("BF16", True, ["m-DFlash-BF16"]),
        ("", True, ["m-DFlash-BF16"]),
        ("Q5_0", False, ["a-Q5_0", "b-Q5_0"]),
        ("Q6_K", False, ["Q6_K/m"]),
        ("Q6_K/m-00002-of-00002.gguf", False, ["Q6_K/m"]),
        ("Q8_0", False, []),
        ("(", False, []),
    ],
)
def test_a_choice_matches_whole_names_of_complete_models(choice, drafter, expected):
    names = """m-Q4_K_M m-UD-Q4_K_M m-UD-Q2_K_XL m.BF16 m-DFlash-BF16 mmproj-F16 a-Q5_0 b-Q5_0
        Q6_K/m-00001-of-00002 Q6_K/m-00002-of-00002 m-Q8_0-00001-of-00002 ../m-Q8_0"""
    offered = variants({f"{name}.gguf": 1 for name in names.split()})
    assert [each.stem for each in matching(offered, choice, drafter=drafter)] == expected


def test_a_split_file_is_planned_and_examined_from_its_headers(hub, run, files):
    status, printed = run("fit", "-hf", SPLIT, "--json")
    assert (status, json.loads(printed)["model"]["commit"]) == (0, COMMIT)
    for part in PARTS:
        assert 0 < hub.sent_bytes[NAME, part] < (files / "UD-Q8_0" / part).stat().st_size / 2
    status, printed = run("doctor", "-hf", NAME, "--hf-file", f"UD-Q8_0/{PARTS[0]}")
    assert status == 0, printed
    assert "no chat template" not in printed
    assert ChatTemplate.of(locate(SPLIT)).source == tiny.TEMPLATE
    with pytest.raises(OptionError):
        start(SPLIT, gpu_memory_utilization=1e-6)
    assert not hub.downloads


def test_a_split_file_downloads_resumes_and_starts_offline(hub, files, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 4096)
    source = locate(SPLIT)
    hub.cut_once.add(PARTS[1])
    source.fetch_weights()
    size = (files / "UD-Q8_0" / PARTS[1]).stat().st_size
    assert not hub.cut_once
    assert size <= hub.sent_bytes[NAME, PARTS[1]] <= size + 4096

    # A plan of a later commit brings no weights.
    hub.commits[NAME] = LATER
    assert locate(SPLIT).commit == LATER
    hub.outage = 503
    assert locate(SPLIT, COMMIT[:8]).commit == COMMIT
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    ids, info = answer(SPLIT)
    assert ids == answer(files / "UD-Q8_0" / PARTS[0])[0]
    assert snapshot_at(info.folder) == (NAME, COMMIT)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        locate(f"{NAME}:TQ1_0")
    with pytest.raises(CheckpointError, match=f"holds {COMMIT}; give"):
        locate(SPLIT, "v2")


def test_a_tag_starts_offline(hub, monkeypatch):
    locate(SPLIT, "v1").fetch_weights()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(SPLIT, "v1").commit == COMMIT


@pytest.fixture
def llama_cache(hub, tmp_path, monkeypatch):
    """The repository's folder in it."""
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    return tmp_path / "llama" / "models--tiny--model-GGUF"


def fetch_as_llama_cpp(files, folder):
    """It names blobs by their SHA-256, links to them, and keeps no list of files."""
    snapshot = folder / "snapshots" / COMMIT / "UD-Q8_0"
    for each in (snapshot, folder / "blobs", folder / "refs"):
        each.mkdir(parents=True)
    (folder / "refs/main").write_text(COMMIT)
    for part in PARTS:
        data = (files / "UD-Q8_0" / part).read_bytes()
        (folder / "blobs" / (digest := hashlib.sha256(data).hexdigest())).write_bytes(data)
        (snapshot / part).symlink_to(f"../../../blobs/{digest}")


@pytest.mark.parametrize(("commit", "offline"), [(COMMIT, False), (COMMIT, True), (LATER, False)])
@pytest.mark.parametrize("holder", ["llama", "cache"])
def test_a_file_in_either_cache_is_not_downloaded_again(
    hub, files, llama_cache, tmp_path, monkeypatch, holder, commit, offline
):
    fetch_as_llama_cpp(files, folder := tmp_path / holder / llama_cache.name)
    hub.commits[NAME] = commit
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    source = locate(SPLIT)
    assert not source.downloads()
    assert (folder / "refs/main").read_text() == COMMIT  # or llama.cpp would lose it offline
    source.fetch_weights()
    assert source.root == folder / "snapshots" / commit
    assert source.folder.is_file() and not hub.downloads
    assert (folder / "refs/main").read_text() == commit


def test_a_new_file_goes_where_llama_cpp_looks(hub, llama_cache, tmp_path):
    locate(SPLIT).fetch_weights()
    snapshot = llama_cache / "snapshots" / (llama_cache / "refs/main").read_text()
    assert sorted(path.name for path in snapshot.rglob("*.gguf")) == PARTS
    assert not list((tmp_path / "cache").rglob("*.gguf"))


def test_only_the_missing_parts_must_fit_the_disk(hub, run, files, free_disk):
    source, second = locate(SPLIT), (files / "UD-Q8_0" / PARTS[1]).stat().st_size
    hf_hub_download(NAME, f"UD-Q8_0/{PARTS[0]}")
    hub.downloads.clear()
    free_disk(second - 1)
    assert "fits the memory, but not the disk" in run("fit", NAME)[1]
    with pytest.raises(CheckpointError, match="the download needs"):
        source.fetch_weights()
    assert not hub.downloads
    free_disk(second)
    source.fetch_weights()
    assert hub.downloads == [NAME]


@pytest.mark.parametrize(("model", "problem"), [(NAME, "several"), (f"{NAME}:Q3", "no GGUF")])
def test_without_a_choice_the_files_are_listed(hub, model, problem):
    with pytest.raises(CheckpointError, match=problem) as caught:
        locate(model)
    assert f"GB  UD-Q8_0/{PARTS[0]}" in str(caught.value)
    assert "GB  m-TQ1_0.gguf" in str(caught.value)


def test_fit_judges_every_file(hub, run):
    status, printed = run("fit", NAME)
    assert status == 0
    assert "unsupported: it holds tensors in TQ1_0" in printed
    assert "fits, with a context" in printed
    status, printed = run("fit", NAME, "--memory", "2MiB", "--json")
    verdicts = {file["verdict"] for file in json.loads(printed)["files"]}
    assert (status, verdicts) == (1, {"unsupported", "too_large"})
    assert not hub.downloads


def test_safetensors_come_first_and_a_drafter_is_found(
    hub, run, tmp_path, tiny_model, tiny_drafters
):
    folder = hub.folders["tiny/both"] = shutil.copytree(tiny_model(), tmp_path / "both")
    (folder / "m-BF16.gguf").write_bytes(b"GGUF")
    drafter = str(folder / "m-DFlash-BF16.gguf")
    assert run("gguf", "export", str(tiny_drafters["laguna"].folder), drafter)[0] == 0
    assert isinstance(locate("tiny/both"), SafetensorsCheckpoint)
    planned = json.loads(run("fit", "tiny/both", "-hfd", "tiny/both:BF16", "--json")[1])
    assert planned["drafter"] == {"name": "tiny/both:m-DFlash-BF16.gguf", "commit": COMMIT}
    assert not hub.downloads
    assert "dflash" in answer("tiny/both", {"model": "tiny/both:bf16"})[1].drafters


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-hf a/b -hff x.bin", "must name a .gguf file"),
        ("./m.gguf -hff x.gguf", "needs a repository"),
        ("-m m.gguf -hf a/b", "expected one model"),
    ],
)
def test_flags_that_disagree_are_refused(capsys, words, cause):
    assert main(["serve", "--dry-run", *words.split()]) == 2
    assert cause in capsys.readouterr().err
